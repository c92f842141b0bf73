//! Each family of operators, and models as exporters write them, against values worked out by hand
//! or by plain loops.

mod control;
mod elementwise;
mod exports;
mod harness;
mod indexing;
mod linear;
mod movement;
mod norm;
mod reduce;
mod sequence;
mod sizes;
