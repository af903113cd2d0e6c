#include "targets/cuda/background.h"

#include <Python.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace torchtrace::cuda {
namespace {

// A thread ends when it finds no work, so none idles.
class Workers {
 public:
  void add(std::packaged_task<std::string()> task) {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(task));
    if (running_ >= most_) return;
    std::thread(&Workers::work, this).detach();
    ++running_;
  }

  // The compiler's own state is destroyed at exit, which would crash a thread that is still in it.
  void stop() {
    if (getpid() != process_) return;
    std::unique_lock lock(mutex_);
    waiting_.clear();
    finished_.wait(lock, [&] { return running_ == 0; });
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    while (!waiting_.empty()) {
      std::packaged_task<std::string()> task = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
    --running_;
    finished_.notify_all();
  }

  const unsigned most_ = std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U);
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable finished_;
  std::deque<std::packaged_task<std::string()>> waiting_;
  unsigned running_ = 0;
};

Workers* workers = nullptr;  // never destroyed

}  // namespace

std::shared_future<std::string> in_background(std::function<std::string()> work) {
  if (workers == nullptr) {
    workers = new Workers;
    Py_AtExit([] { workers->stop(); });
  }
  std::packaged_task<std::string()> task(std::move(work));
  std::shared_future<std::string> result = task.get_future();
  workers->add(std::move(task));
  return result;
}

}  // namespace torchtrace::cuda
