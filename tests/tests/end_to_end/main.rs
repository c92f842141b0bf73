//! End-to-end tests. They are one program, since each would take long to link.

mod api;
mod artifacts;
mod builder;
mod cache;
mod calibration;
mod cancel;
mod cli;
mod control;
mod convolution;
mod custom;
mod faults;
mod fusion;
mod gpu;
mod load;
mod narrow;
mod numpy;
mod precision;
mod profiles;
mod quantized;
mod random_models;
mod rewrites;
mod snapshots;
mod state;
mod templates;
mod threads;
mod tuning;
