// In NVRTC's place, the host's compiler makes a shared library of each kernel.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>
#include <string>

#include "device.h"

namespace {

constexpr int kFailedToCompile = 6;

struct Compilation {
  std::string source;
  std::string log;
  std::string code = "none";  // for a kernel that will not run
};

std::string for_host(const std::string& source) {
  static const std::regex operand(R"([:,]\s*"[=+]?[fhr]"\()");
  static const std::regex statement(R"(\basm\()");
  static const std::regex kernel(R"(__launch_bounds__\([^)]*\) (\w+)\()");
  static const std::regex barrier("__sync|across_row|multiply_add");
  std::smatch found;
  std::regex_search(source, found, kernel);
  const std::string adapter = "Adapter<" + found.str(1) + ">";
  const bool has_barriers = std::regex_search(
      source.substr(std::min(source.find("namespace part"), source.find("__global__"))), barrier);
  return "#include \"prelude.h\"\n" +
         std::regex_replace(std::regex_replace(source, operand, ", ("), statement, "ptx(") +
         "extern \"C\" [[gnu::visibility(\"default\")]] const simulated_gpu::Entry entry{" + adapter +
         "::run_thread, " + adapter + "::kArgumentBytes, " + (has_barriers ? "true" : "false") + "};\n";
}

std::string text_of(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

int give(const std::string& text, std::size_t* size) {
  *size = text.size();
  return 0;
}

int give(const std::string& text, char* target) {
  text.copy(target, text.size());
  return 0;
}

}  // namespace

extern "C" {

// No real release has these versions, so the kernel cache keeps the kinds of code apart.
int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = simulated_gpu::is_idle() ? 1001 : 1000;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "the host's compiler failed"; }

int nvrtcCreateProgram(Compilation** made, const char* source) {
  *made = new Compilation{source};
  return 0;
}

int nvrtcDestroyProgram(Compilation** compilation) {
  delete *compilation;
  return 0;
}

int nvrtcCompileProgram(Compilation* compilation) {
  if (simulated_gpu::DryRun::is_on() || simulated_gpu::is_idle()) return 0;
  std::string name = std::filesystem::temp_directory_path() / "kernel-XXXXXX";
  const std::filesystem::path folder = mkdtemp(name.data());
  std::ofstream(folder / "kernel.cpp") << for_host(compilation->source);
  // A misaligned access traps, as it would on a card.
  const std::string command = "cd '" + name +
                              "' && LD_PRELOAD= '" HOST_COMPILER "' -I '" PRELUDE_FOLDER
                              "' -O1 -shared -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing"
                              " -fsanitize=alignment -fsanitize-undefined-trap-on-error -nodefaultlibs"
                              " kernel.cpp -lgcc -o kernel.so 2> log";
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  compilation->log = text_of(folder / "log");
  compilation->code = text_of(folder / "kernel.so");
  std::filesystem::remove_all(folder);
  return status == 0 ? 0 : kFailedToCompile;
}

int nvrtcGetProgramLogSize(Compilation* done, std::size_t* size) { return give(done->log, size); }
int nvrtcGetProgramLog(Compilation* done, char* log) { return give(done->log, log); }
int nvrtcGetCUBINSize(Compilation* done, std::size_t* size) { return give(done->code, size); }
int nvrtcGetCUBIN(Compilation* done, char* code) { return give(done->code, code); }
int nvrtcGetPTXSize(Compilation* done, std::size_t* size) { return give(done->code, size); }
int nvrtcGetPTX(Compilation* done, char* code) { return give(done->code, code); }

}  // extern "C"
