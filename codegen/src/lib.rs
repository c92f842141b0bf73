//! Internal to anyshape: turns loop nests into machine code
