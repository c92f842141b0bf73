//! Each family of operators, and models as exporters write them, against values worked out by hand
//! or by plain loops.

mod attention;
mod classical;
mod control;
mod conv;
mod dense;
mod elementwise;
mod exports;
mod fused;
mod harness;
mod indexing;
mod linear;
mod movement;
mod norm;
mod pool;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod sequence;
mod served;
mod signal;
mod sizes;
mod strict;
mod vendor;
