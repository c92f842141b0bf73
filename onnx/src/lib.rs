//! Internal to anyshape: reads ONNX files into graphs
