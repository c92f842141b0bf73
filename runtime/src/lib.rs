//! Loads and runs programs compiled by anyshape
