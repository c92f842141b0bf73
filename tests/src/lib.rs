//! End-to-end tests of anyshape
