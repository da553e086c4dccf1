//! Fairlead with a real Kubernetes cluster.

mod control_plane;
