//! A first configuration, from `import` or `init`, and the DNS that a new cluster needs.

mod dns;
mod imported;
mod new_cluster;
