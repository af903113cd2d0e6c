// The kernels that a plan would compile, and their compiler, for tests that have no GPU.
#include <string>
#include <vector>

#include "bindings/bindings.h"
#include "ir/text.h"
#include "python/objects.h"
#include "runtime/schedule.h"
#include "targets/cuda/compiler.h"

namespace torchtrace {
namespace {

// For a function of the IR whose tensors are on a GPU.
std::vector<std::string> cuda_sources(const std::string& text) {
  const ir::Function function = ir::parse(text);
  const std::vector<bool> escapes = find_escaping(function);
  const Assumptions assumed;
  std::vector<std::string> sources;
  for (const std::span<const ir::Instruction> step : split_into_steps(function)) {
    if (!step[0].is_in_stretch()) continue;
    std::vector<ir::ValueId> dying;
    const Schedule schedule =
        make_schedule(make_dataflow(function, step, escapes, fusion::Recipes::Written), dying);
    for (const Job& job : schedule.jobs) {
      const auto* kernel = std::get_if<cuda::GeneratedKernel>(&job.work);
      const std::optional<cuda::Code> code = kernel != nullptr ? kernel->code : layer_code(job);
      if (code) sources.push_back(code->whole());
    }
  }
  return sources;
}

PyObject* list_cuda_sources(PyObject* /*module*/, PyObject* text) {
  return at_boundary([&] {
    std::vector<Ref> sources;
    for (const std::string& source : cuda_sources(str_of(text))) sources.push_back(make_str(source));
    return make_list(sources);
  });
}

PyObject* compile_cuda(PyObject* /*module*/, PyObject* args) {
  const char* source = nullptr;
  int architecture = 0;
  if (PyArg_ParseTuple(args, "si:_compile_cuda", &source, &architecture) == 0) return nullptr;
  return at_boundary([&] {
    const std::string code = cuda::compile(source, architecture, cuda::kernel_folder());
    return steal_or_throw(PyBytes_FromStringAndSize(code.data(), std::ssize(code)));
  });
}

PyMethodDef functions[] = {
    {"_cuda_sources", list_cuda_sources, METH_O, "_cuda_sources(ir): the kernels of a function for a GPU."},
    {"_compile_cuda", compile_cuda, METH_VARARGS, "_compile_cuda(source, architecture): its machine code."},
    {}};

const Binding binding([](PyObject* module) { check(PyModule_AddFunctions(module, functions)); });

}  // namespace
}  // namespace torchtrace
