//! The one declaration of which operators have a schedule template, and of what each template fuses.
//!
//! Fusion reads it to form kernels, and `schedules` reads it to pick a kernel's template. An operator
//! with no template has a formula, which the generic template evaluates wherever it is read.

use crate::Tokens;
use crate::{Graph, NodeId, Op, Physical};

/// A hand-written schedule. CPUs and GPUs each have their own code for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Template {
    /// A matmul, with plain, packed or block-quantised weights.
    MatMul,
    /// Attention, with its scores never stored.
    Attention,
    /// A depthwise convolution.
    Depthwise,
    /// Winograd's convolution, on a CPU only.
    Winograd,
    /// Softmax of each row.
    Softmax,
    /// Layer or RMS normalisation of each row.
    Norm,
    /// Writes at indices that come from data.
    Scatter,
    /// Writes in place into a key/value cache.
    Update,
    /// A running reduction of each row.
    Scan,
    /// Sorts each row.
    Sort,
    /// The greatest or least few of each row, on a CPU only.
    TopK,
    /// A running reduction down each column, on a CPU only.
    OuterScan,
    /// Order statistics of each row.
    Kth,
}

/// Which producers of an operand a template can compute in place, so that they are never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prologue {
    /// Any that has a formula, since each element is read once.
    Any,
    /// Only views, since each element is read several times.
    Views,
    /// Views that leave plain strides, or else any that only moves elements, which is then gathered.
    Strided,
    /// Only moves, zero padding and widening, which a GPU's asynchronous copies can do.
    Copies,
    /// As much as attention's score expression allows, by how often it reads each element.
    Score,
    /// None: the template reads the operand's buffer by address.
    Nothing,
}

impl Template {
    /// The template that `op` is scheduled by, if it has one.
    pub fn of(op: &Op) -> Option<Self> {
        Some(match op {
            Op::MatMul
            | Op::Physical(Physical::PackedMatMul { .. } | Physical::BlockMatMul { .. }) => {
                Self::MatMul
            }
            Op::Physical(Physical::Depthwise(_)) => Self::Depthwise,
            Op::Physical(Physical::Winograd(_)) => Self::Winograd,
            Op::Attention { .. } => Self::Attention,
            Op::Softmax => Self::Softmax,
            Op::Norm { .. } => Self::Norm,
            Op::Scatter(_) => Self::Scatter,
            Op::Update { .. } => Self::Update,
            Op::Scan(_) => Self::Scan,
            Op::Sort { .. } => Self::Sort,
            Op::Physical(Physical::TopK { .. }) => Self::TopK,
            Op::Physical(Physical::OuterScan(..)) => Self::OuterScan,
            Op::Kth => Self::Kth,
            _ => return None,
        })
    }

    /// Whether this template takes each result through an epilogue of elementwise operators, reshapes and
    /// transposes before it stores it. An operator with such a template is called an anchor.
    pub fn has_epilogue(self) -> bool {
        match self {
            Self::MatMul
            | Self::Attention
            | Self::Depthwise
            | Self::Winograd
            | Self::Softmax
            | Self::Norm => true,
            Self::Scatter
            | Self::Update
            | Self::Scan
            | Self::OuterScan
            | Self::Sort
            | Self::TopK
            | Self::Kth => false,
        }
    }
}

impl Op {
    /// Whether this operator has a template that [takes an epilogue](Template::has_epilogue).
    pub fn is_anchor(&self) -> bool {
        Template::of(self).is_some_and(Template::has_epilogue)
    }
}

impl Graph {
    /// What the template of `node` can fuse into its operand at `position`. `None` if it has no template.
    pub fn prologue(&self, node: NodeId, position: usize, is_gpu: bool) -> Option<Prologue> {
        let op = &self[node].op;
        let is_quantized = matches!(op, Op::Physical(Physical::BlockMatMul { .. }));
        Some(match (Template::of(op)?, position) {
            (Template::MatMul, 0) | (Template::Attention, 1 | 2) if is_gpu => Prologue::Copies,
            (Template::MatMul, 1) if is_gpu && *op == Op::MatMul => Prologue::Copies,
            // These are words of int8 activations.
            (Template::MatMul, 0) if is_quantized && self.dtype(self[node].args[0]).is_int() => {
                Prologue::Nothing
            }
            (Template::MatMul, 0) => Prologue::Strided,
            // A plain right operand is packed again for each block of rows, and there is seldom a second.
            (Template::MatMul, 1) if *op == Op::MatMul => Prologue::Any,
            // These are the scales, zero points and steps of quantised weights.
            (Template::MatMul, 2 | 3) => Prologue::Views,
            (Template::MatMul, _) | (Template::Winograd, 1..) => Prologue::Nothing,
            (Template::Winograd, 0) | (Template::Depthwise, _) | (Template::Kth, 1) => {
                Prologue::Views
            }
            (Template::Attention, _)
                if matches!(op, Op::Attention { packing: Some(_), .. })
                    && position + Tokens::ARGUMENTS >= self[node].args.len() =>
            {
                Prologue::Nothing
            }
            (Template::Attention, 3..) => Prologue::Score,
            _ => Prologue::Any,
        })
    }
}
