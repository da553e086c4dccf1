//! The lab of network namespaces that the demo, the tests and the benchmarks share.
