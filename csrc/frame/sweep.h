// Frees what the cache holds for functions and modules that only the cache itself keeps alive, as it does
// through the globals of a function made by exec(), or through a backend that refers to its model.
#pragma once

namespace torchtrace {

// From now on, sweeps before each full garbage collection, and before another if the cache has doubled.
void sweep_with_collector();

}  // namespace torchtrace
