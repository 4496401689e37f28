// A layer for the OpenCL loader. While the variable FAIL_WAITS is set, waits fail as they do after
// a GPU's reset. The real wait comes first, so no kernel is left running.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>

namespace {

// From OpenCL's headers: an error, the version of the layers' interface, and two places in the
// table of functions.
constexpr int kOutOfResources = -5;
constexpr unsigned kVersion = 100;
constexpr int kWaitForEvents = 41;
constexpr int kFinish = 47;

void* const* driver = nullptr;
std::array<void*, kFinish + 1> layer{};

template <int Place, class... Arguments> int failing(Arguments... arguments) {
  const int status = reinterpret_cast<int (*)(Arguments...)>(driver[Place])(arguments...);
  return std::getenv("FAIL_WAITS") != nullptr ? kOutOfResources : status;
}

} // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int clGetLayerInfo(unsigned /*name*/, std::size_t /*size*/, unsigned* version,
                              std::size_t* /*written*/) {
  *version = kVersion;
  return 0;
}

extern "C" int clInitLayer(unsigned /*count*/, void* const* below, unsigned* count, void*** table) {
  driver = below;
  std::copy_n(below, layer.size(), layer.begin());
  layer[kWaitForEvents] = reinterpret_cast<void*>(failing<kWaitForEvents, unsigned, void*>);
  layer[kFinish] = reinterpret_cast<void*>(failing<kFinish, void*>);
  *count = layer.size();
  *table = layer.data();
  return 0;
}

// Newer loaders ask for these two instead.
extern "C" int clInitLayerWithProperties(unsigned below_count, void* const* below, unsigned* count,
                                         void*** table, const void* /*properties*/) {
  return clInitLayer(below_count, below, count, table);
}

extern "C" int clDeinitLayer() { return 0; }
// NOLINTEND(readability-identifier-naming)
