//! Internal to anyshape: turns fused groups into loop nests

pub mod math;
