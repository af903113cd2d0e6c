#include "targets/cuda/compiler.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "torch/shared_library.h"

namespace torchtrace::cuda {
namespace {

// Each is the function of that name in nvrtc.h.
struct Nvrtc {
  int (*Version)(int*, int*);
  const char* (*GetErrorString)(int);
  int (*CreateProgram)(void**, const char*, const char*, int, const char* const*, const char* const*);
  int (*DestroyProgram)(void**);
  int (*CompileProgram)(void*, int, const char* const*);
  int (*GetProgramLogSize)(void*, std::size_t*);
  int (*GetProgramLog)(void*, char*);
  int (*GetCUBINSize)(void*, std::size_t*);
  int (*GetCUBIN)(void*, char*);
};

// The one that torch has loaded comes first, since that suits the driver.
void* open_nvrtc() {
  for (const int flags : {RTLD_LAZY | RTLD_NOLOAD, RTLD_LAZY}) {
    for (const char* name : {"libnvrtc.so.12", "libnvrtc.so.13"}) {
      if (void* handle = dlopen(name, flags)) return handle;
    }
  }
  return nullptr;
}

Nvrtc find_nvrtc() {
  Nvrtc found{};
  SharedLibrary library{open_nvrtc()};
  library.find(found.Version, "nvrtcVersion");
  library.find(found.GetErrorString, "nvrtcGetErrorString");
  library.find(found.CreateProgram, "nvrtcCreateProgram");
  library.find(found.DestroyProgram, "nvrtcDestroyProgram");
  library.find(found.CompileProgram, "nvrtcCompileProgram");
  library.find(found.GetProgramLogSize, "nvrtcGetProgramLogSize");
  library.find(found.GetProgramLog, "nvrtcGetProgramLog");
  library.find(found.GetCUBINSize, "nvrtcGetCUBINSize");
  library.find(found.GetCUBIN, "nvrtcGetCUBIN");
  if (!library.is_complete) throw std::runtime_error("libnvrtc.so.12 or libnvrtc.so.13 was not found");
  return found;
}

const Nvrtc& nvrtc() {
  static const Nvrtc found = find_nvrtc();
  return found;
}

using CompilerFlags = std::array<const char*, 4>;

std::string run_nvrtc(const std::string& source, const CompilerFlags& flags) {
  const Nvrtc& api = nvrtc();
  void* program = nullptr;
  if (const int status = api.CreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr))
    throw std::runtime_error(api.GetErrorString(status));
  const auto destroy = c10::make_scope_exit([&] { api.DestroyProgram(&program); });
  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    get_size(program, &size);
    std::string bytes(size, '\0');
    get(program, bytes.data());
    return bytes;
  };
  if (const int status = api.CompileProgram(program, flags.size(), flags.data())) {
    const std::string log = fetch(api.GetProgramLogSize, api.GetProgramLog);
    throw std::runtime_error(api.GetErrorString(status) + (": " + log.substr(0, log.find('\0'))));
  }
  return fetch(api.GetCUBINSize, api.GetCUBIN);
}

// An entry is this line, and then the code. One that doesn't match its line is rebuilt.
std::string header_for(const std::string& code) { return "torchtrace kernel 1 " + c10::sha1(code).str(); }

std::optional<std::string> read_entry(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string header;
  std::ostringstream code;
  if (!std::getline(file, header) || !(code << file.rdbuf())) return std::nullopt;
  return header == header_for(code.str()) ? std::optional(code.str()) : std::nullopt;
}

// A folder that can't be written to only costs the next process its time.
void write_entry(const std::filesystem::path& path, const std::string& code) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  std::string draft = path.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  close(descriptor);
  std::ofstream(draft, std::ios::binary) << header_for(code) << '\n' << code;
  std::filesystem::rename(draft, path, error);
  if (error) std::filesystem::remove(draft, error);
}

}  // namespace

std::filesystem::path kernel_folder() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {{"TORCHTRACE_CACHE_DIR", "kernels"},
                                                             {"XDG_CACHE_HOME", "torchtrace/kernels"},
                                                             {"HOME", ".cache/torchtrace/kernels"}};
  for (const auto& [variable, below] : kPlaces) {
    const char* root = std::getenv(variable);
    std::error_code error;
    if (root != nullptr && *root != '\0')
      return std::filesystem::absolute(std::filesystem::path(root) / below, error);
  }
  return {};
}

std::string compile(const std::string& source, int architecture, const std::filesystem::path& folder) {
  const std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
  // Eager rounds after each operation, so a product must not join the sum that follows it.
  const CompilerFlags flags = {target.c_str(), "--std=c++17", "--fmad=false",
                               "--device-as-default-execution-space"};
  if (folder.empty()) return run_nvrtc(source, flags);

  int major = 0;
  int minor = 0;
  nvrtc().Version(&major, &minor);
  std::string key = std::to_string(major) + "." + std::to_string(minor);
  for (const char* flag : flags) key += flag;
  const std::filesystem::path path = folder / c10::sha1(key + source).str();
  if (std::optional<std::string> code = read_entry(path)) return *std::move(code);
  std::string code = run_nvrtc(source, flags);
  write_entry(path, code);
  return code;
}

}  // namespace torchtrace::cuda
