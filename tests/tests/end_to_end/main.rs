//! End-to-end tests. They are one program, since each would take long to link.

mod api;
mod artifacts;
mod builder;
#[cfg(unix)]
mod cache;
mod calibration;
mod cancel;
mod cli;
mod control;
mod convolution;
#[cfg(unix)]
mod custom;
mod faults;
#[cfg(unix)]
mod files;
mod float_mode;
mod fusion;
mod generation;
mod gpu;
mod halves;
mod kernels;
mod limits;
mod load;
mod loop_text;
mod names;
mod narrow;
mod numpy;
mod outliers;
mod padding;
mod pipelines;
mod platforms;
mod precision;
mod process;
mod profiles;
mod quantized;
mod random_models;
mod reports;
mod rewrites;
mod seeds;
#[cfg(unix)]
mod sessions;
mod sizes;
mod snapshots;
mod state;
mod stored;
mod sums;
mod templates;
mod tensor_files;
mod threads;
mod tiers;
mod tuning;
mod verify;
mod widths;
