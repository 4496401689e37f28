// Launches, copies and their events. The backend runs the commands of all queues in one order, so
// each already follows the events that it names.
#include <cstdio>
#include <cstdlib>

#include "driver.hpp"

namespace rig {
namespace {

using std::size_t;

/// The status of a command, whose event this makes if the caller wants one.
cl_int enqueued(bool has_worked, cl_command_queue queue, cl_event* event) {
  if (!has_worked || !event) {
    return status(has_worked);
  }
  *event = new _cl_event{{}, queue, nullptr};
  return status(backend::record(&(*event)->end));
}

/// Adds the kernel's name to the file that LOWP_RIG_LAUNCHES names, if it is set.
void note_launch(const std::string& entry) {
  static const char* const path = std::getenv("LOWP_RIG_LAUNCHES");
  static std::FILE* const file = path ? std::fopen(path, "a") : nullptr;
  if (file) {
    std::fprintf(file, "%s\n", entry.c_str());
    std::fflush(file);
  }
}

cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint axes, const size_t*,
              const size_t* items, const size_t* group, cl_uint, const cl_event*, cl_event* event) {
  backend::Kernel* const built = kernel->program->built;
  if (axes != 1 || !group || *group == 0 || *group > backend::kMaxGroupSize || *items % *group) {
    return CL_INVALID_WORK_GROUP_SIZE;
  }
  note_launch(kernel->program->entry);
  return enqueued(backend::launch(built, *items / *group, *group, kernel->arguments), queue, event);
}

cl_int copy(cl_command_queue queue, cl_bool blocks, void* to, const void* from, size_t bytes,
            cl_uint, const cl_event*, cl_event* event) {
  return enqueued(backend::copy(to, from, bytes) && (!blocks || backend::wait_for_all()), queue,
                  event);
}

cl_int fill(cl_command_queue queue, void* to, const void* pattern, size_t pattern_bytes,
            size_t bytes, cl_uint, const cl_event*, cl_event* event) {
  return enqueued(backend::fill(to, pattern, pattern_bytes, bytes), queue, event);
}

cl_int marker(cl_command_queue queue, cl_uint, const cl_event*, cl_event* event) {
  return enqueued(true, queue, event);
}

cl_int finish(cl_command_queue) { return status(backend::wait_for_all()); }

cl_int wait_for(cl_uint count, const cl_event* events) {
  bool has_worked = true;
  for (cl_uint k = 0; k < count && has_worked; ++k) {
    has_worked = backend::wait(events[k]->end);
  }
  return status(has_worked);
}

cl_int execution_status(cl_event event) {
  switch (backend::progress(event->end)) {
  case backend::Progress::running: return CL_RUNNING;
  case backend::Progress::complete: return CL_COMPLETE;
  default: return CL_OUT_OF_RESOURCES;
  }
}

cl_int event_info(cl_event event, cl_uint name, size_t room, void* to, size_t* size) {
  const Answer is{room, to, size};
  switch (name) {
  case CL_EVENT_COMMAND_QUEUE: return is(event->queue);
  case CL_EVENT_CONTEXT: return is(event->queue->context);
  case CL_EVENT_COMMAND_TYPE: return is(cl_uint{CL_COMMAND_MARKER});
  case CL_EVENT_COMMAND_EXECUTION_STATUS: return is(execution_status(event));
  default: return CL_INVALID_VALUE;
  }
}

cl_int retain_event(cl_event event) {
  ++event->references;
  return CL_SUCCESS;
}

cl_int release_event(cl_event event) {
  if (--event->references == 0) {
    backend::forget(event->end);
    delete event;
  }
  return CL_SUCCESS;
}

} // namespace

void add_command_calls(Extensions& extensions) {
  dispatch.clEnqueueNDRangeKernel = launch;
  dispatch.clEnqueueMarkerWithWaitList = dispatch.clEnqueueBarrierWithWaitList = marker;
  dispatch.clFlush = succeed;
  dispatch.clFinish = finish;
  dispatch.clWaitForEvents = wait_for;
  dispatch.clGetEventInfo = event_info;
  dispatch.clRetainEvent = retain_event;
  dispatch.clReleaseEvent = release_event;
  extensions["clEnqueueMemcpyINTEL"] = untyped(copy);
  extensions["clEnqueueMemFillINTEL"] = untyped(fill);
}

} // namespace rig
