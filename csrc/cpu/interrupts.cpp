// Lets Python's signal handlers run during a long op, as they would between two short ones.
//
// torch turns any C++ exception into a RuntimeError, so a handler's own exception cannot be thrown.
// It is queued as a pending call, which the interpreter makes as soon as the op returns.
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

#include "cpu/engine.h"

// Weak, so that the library needs no Python to link or load. Without one, these are null.
extern "C" {
struct PyObject;
[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] int PyGILState_Ensure();
[[gnu::weak]] void PyGILState_Release(int);
[[gnu::weak]] int Py_MakePendingCalls();
[[gnu::weak]] int Py_AddPendingCall(int (*)(void*), void*);
[[gnu::weak]] void PyErr_Fetch(PyObject**, PyObject**, PyObject**);
[[gnu::weak]] void PyErr_Restore(PyObject*, PyObject*, PyObject*);
[[gnu::weak]] PyObject* PyEval_GetFrame();
[[gnu::weak]] PyObject* PyFrame_GetBack(PyObject*);
[[gnu::weak]] void Py_IncRef(PyObject*);
[[gnu::weak]] void Py_DecRef(PyObject*);
}

namespace gcnkern::cpu {
namespace {

// Taking the GIL from a busy thread costs 5 ms.
constexpr std::chrono::milliseconds kBetweenPolls{50};

struct Raised {
  PyObject *caller, *type, *value, *traceback;
};

bool runs_inside(PyObject* caller) {
  PyObject* frame = PyEval_GetFrame();
  while (frame) {
    frame = PyFrame_GetBack(frame);
    Py_DecRef(frame);  // it is running, so it lives on
    if (frame == caller) return true;
  }
  return false;
}

int raise_in_caller(void* argument) {
  const Raised* raised = static_cast<Raised*>(argument);
  // A finaliser that ran first would swallow the exception, and let the unfinished result out.
  if (runs_inside(raised->caller) && Py_AddPendingCall(raise_in_caller, argument) == 0) return 0;
  Py_DecRef(raised->caller);
  PyErr_Restore(raised->type, raised->value, raised->traceback);
  delete raised;
  return -1;
}

bool a_handler_raises() {
  PyObject* caller = PyEval_GetFrame();
  // This runs the handlers and also empties the queue, which makes room for the call below.
  if (!caller || Py_MakePendingCalls() == 0) return false;
  Py_IncRef(caller);
  Raised* raised = new Raised{caller, nullptr, nullptr, nullptr};
  PyErr_Fetch(&raised->type, &raised->value, &raised->traceback);
  return Py_AddPendingCall(raise_in_caller, raised) == 0;
}

}  // namespace

bool interrupted() {
  // Python runs handlers on the main thread alone.
  if (!Py_IsInitialized || !Py_IsInitialized() || syscall(SYS_gettid) != getpid()) return false;
  using Clock = std::chrono::steady_clock;
  static Clock::time_point last_poll;
  if (Clock::now() - last_poll < kBetweenPolls) return false;
  const int gil = PyGILState_Ensure();
  const bool raised = a_handler_raises();
  PyGILState_Release(gil);
  last_poll = Clock::now();
  return raised;
}

}  // namespace gcnkern::cpu
