//! Internal to anyshape: rewrites, layouts and fusion
