//! anyshape
