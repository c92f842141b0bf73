//! Internal to anyshape: turns fused groups into loop nests
