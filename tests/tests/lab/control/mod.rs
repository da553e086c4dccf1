//! The control plane's rules: a change is a transaction, and it costs what it changes.

mod large;
mod pools;
mod random;
mod transactions;
