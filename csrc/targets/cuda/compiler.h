// Compiles CUDA C++ with the NVRTC that comes with torch, and keeps the results on disk.
#pragma once

#include <filesystem>
#include <string>

namespace torchtrace::cuda {

// Under TORCHTRACE_CACHE_DIR, or else the user's cache folder. Empty if there is neither.
std::filesystem::path kernel_folder();

// The machine code, for an architecture such as 90. It is read from the folder, or else written there.
// Throws std::runtime_error with the compiler's log. Any number of threads and processes may compile at once.
std::string compile(const std::string& source, int architecture, const std::filesystem::path& folder);

}  // namespace torchtrace::cuda
