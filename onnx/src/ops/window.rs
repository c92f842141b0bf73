//! The geometry of a sliding window, for convolution and pooling: strides, dilations and padding.

use std::cmp::Ordering;

use anyshape_graph::Scope;

use super::prelude::*;

/// Up to this many taps, a fixed count that can be unrolled is worth any wasted ones.
const SHORT_KERNEL: i64 = 16;

/// From this many places over each element of an axis, a pass for that axis alone pays for storing
/// its result.
const SEPARATE_OVERLAP: i64 = 4;

/// How a window moves along one axis.
#[derive(Clone)]
pub struct WindowAxis {
    /// The image's size.
    pub size: Dim,
    pub kernel: Dim,
    pub stride: i64,
    pub dilation: i64,
    /// The padding before and after the image.
    pub pads: [Dim; 2],
    /// How many places the window takes.
    pub count: Dim,
}

impl WindowAxis {
    /// A window of one element, at every place.
    fn unit(size: &Dim) -> Self {
        let (size, count, pads) = (size.clone(), size.clone(), [Dim::ZERO, Dim::ZERO]);
        Self { size, kernel: Dim::ONE, stride: 1, dilation: 1, pads, count }
    }

    /// From the window's first element to its last.
    pub fn span(&self) -> Dim {
        (&self.kernel - 1) * self.dilation + 1
    }

    /// Where element `tap` of the window is in the image, when the window is at `place`.
    pub fn source(&self, place: &Dim, tap: &Dim) -> Dim {
        place * self.stride + tap * self.dilation - &self.pads[0]
    }

    /// Pads by `total`. An odd element goes at the end if `upper`, else at the start.
    fn pad_evenly(&mut self, total: &Dim, upper: bool) {
        let total = total.max(0);
        self.pads = [total.floor_div(2), total.ceil_div(2)];
        self.pads.rotate_left(usize::from(!upper));
    }
}

/// The attribute `name`: `count` integers, each `least` by default and none below it.
fn per_axis(n: &Node, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let given = n.ints(name).filter(|values| !values.is_empty());
    let values = given.map_or(vec![least; count], <[i64]>::to_vec);
    let valid = values.len() == count && values.iter().all(|&value| value >= least);
    ensure!(valid, "`{name}` needs {count} values of at least {least}, not {values:?}");
    Ok(values)
}

/// The batch size, the channels and the image's sizes.
pub fn image(g: &Graph, x: NodeId) -> Result<(Dim, Dim, Vec<Dim>)> {
    match &g.shape(x)[..] {
        [batch, channels, sizes @ ..] if !sizes.is_empty() => {
            Ok((batch.clone(), channels.clone(), sizes.to_vec()))
        }
        _ => invalid!("it needs a batch axis, a channel axis and at least one more"),
    }
}

/// The attribute `kernel_shape`.
pub fn kernel_shape(n: &Node) -> Result<Vec<Dim>> {
    Ok(n.required("kernel_shape", Node::ints)?.iter().map(|&size| size.into()).collect())
}

/// One [`WindowAxis`] for each axis of an image.
pub struct Window(pub Vec<WindowAxis>);

impl Window {
    /// The node's attributes, with `size` and `count` both set to `sizes`. For `SAME` padding,
    /// also whether it is the upper kind.
    fn read(
        g: &mut Graph,
        n: &Node,
        sizes: &[Dim],
        kernel: &[Dim],
    ) -> Result<(Self, Option<bool>)> {
        let rank = sizes.len();
        ensure!(kernel.len() == rank, "its kernel has {} axes, not {rank}", kernel.len());
        g.need(Cond::all(kernel.iter().map(|size| size.ge(1))), "its kernel cannot be empty")?;
        let (pads, same) = match n.string("auto_pad").unwrap_or("NOTSET") {
            "NOTSET" | "" => (per_axis(n, "pads", 2 * rank, 0)?, None),
            "VALID" => (vec![0; 2 * rank], None),
            "SAME_UPPER" => (vec![0; 2 * rank], Some(true)),
            "SAME_LOWER" => (vec![0; 2 * rank], Some(false)),
            other => invalid!("there is no padding `{other}`"),
        };
        let (strides, dilations) =
            (per_axis(n, "strides", rank, 1)?, per_axis(n, "dilations", rank, 1)?);
        let slide = |axis: usize| WindowAxis {
            size: sizes[axis].clone(),
            kernel: g.facts().simplify(&kernel[axis]),
            stride: strides[axis],
            dilation: dilations[axis],
            pads: [pads[axis].into(), pads[rank + axis].into()],
            count: sizes[axis].clone(),
        };
        Ok((Self((0..rank).map(slide).collect()), same))
    }

    /// The node's window over an image of these sizes.
    pub fn over(g: &mut Graph, n: &Node, sizes: &[Dim], kernel: &[Dim]) -> Result<Self> {
        let (mut window, same) = Self::read(g, n, sizes, kernel)?;
        let overhangs = n.flag("ceil_mode") && n.string("auto_pad") != Some("VALID");
        for slide in &mut window.0 {
            let (size, stride) = (slide.size.clone(), slide.stride);
            let room = &size + &slide.pads[0] + &slide.pads[1] - slide.span();
            slide.count = match same {
                Some(_) => size.ceil_div(stride),
                // A window cannot start in the padding at the end.
                None if overhangs => {
                    (room.ceil_div(stride) + 1).min((&size + &slide.pads[0]).ceil_div(stride))
                }
                None => room.floor_div(stride) + 1,
            };
            if let Some(upper) = same {
                slide.pad_evenly(&((&slide.count - 1) * stride + slide.span() - size), upper);
            }
            g.need(slide.count.ge(0), "its kernel is larger than its padded input")?;
            slide.count = g.facts().simplify(&slide.count);
        }
        Ok(window)
    }

    /// The window of a transposed operator, whose input has `counts` positions and whose result is
    /// the image.
    pub fn taking(g: &mut Graph, n: &Node, counts: &[Dim], kernel: &[Dim]) -> Result<Self> {
        let (mut window, same) = Self::read(g, n, counts, kernel)?;
        let extra = per_axis(n, "output_padding", counts.len(), 0)?;
        // Some exporters put the batch size and the channels in front.
        let wanted = match n.ints("output_shape").unwrap_or_default() {
            [_, _, sizes @ ..] | sizes if sizes.len() == counts.len() => Some(sizes),
            [] => None,
            other => invalid!("`output_shape` needs {} sizes, not {other:?}", counts.len()),
        };
        for (axis, slide) in window.0.iter_mut().enumerate() {
            let covered = (&slide.count - 1) * slide.stride + slide.span() + extra[axis];
            slide.size = match (wanted, same) {
                (Some(sizes), _) => sizes[axis].into(),
                (None, Some(_)) => &slide.count * slide.stride,
                (None, None) => &covered - &slide.pads[0] - &slide.pads[1],
            };
            if wanted.is_some() || same.is_some() {
                slide.pad_evenly(&(covered - &slide.size), same == Some(true));
            }
        }
        Ok(window)
    }

    /// Windows that reduce to the same as this one when each reads the last one's result. Where
    /// places overlap much, one pass for each axis visits far fewer taps.
    pub fn in_passes(&self) -> Vec<Self> {
        let overlap = |slide: &WindowAxis| slide.kernel.as_const().unwrap_or(1) / slide.stride;
        if self.0.iter().filter(|slide| overlap(slide) >= SEPARATE_OVERLAP).count() < 2 {
            return vec![Self(self.0.clone())];
        }
        let pass = |moving: usize| {
            let slide = |(axis, slide): (usize, &WindowAxis)| match axis.cmp(&moving) {
                Ordering::Less => WindowAxis::unit(&slide.count),
                Ordering::Equal => slide.clone(),
                Ordering::Greater => WindowAxis::unit(&slide.size),
            };
            Self(self.0.iter().enumerate().map(slide).collect())
        };
        (0..self.0.len()).map(pass).collect()
    }

    pub fn sizes(&self) -> Vec<Dim> {
        self.0.iter().map(|slide| slide.size.clone()).collect()
    }

    pub fn kernel(&self) -> Vec<Dim> {
        self.0.iter().map(|slide| slide.kernel.clone()).collect()
    }

    /// How many taps to visit on each axis. Exporters spell global pooling as a window far larger
    /// than any image, most of which never falls on it.
    pub fn reach(&self) -> Vec<Dim> {
        let reach = |slide: &WindowAxis| match slide.kernel.as_const() {
            Some(..=SHORT_KERNEL) => slide.kernel.clone(),
            _ => slide.kernel.min((&slide.size + &slide.pads[0]).ceil_div(slide.dilation)),
        };
        self.0.iter().map(reach).collect()
    }

    pub fn counts(&self) -> Vec<Dim> {
        self.0.iter().map(|slide| slide.count.clone()).collect()
    }

    /// [`WindowAxis::source`] on every axis.
    pub fn source(&self, place: &[Dim], tap: &[Dim]) -> Vec<Dim> {
        self.0.iter().zip(place).zip(tap).map(|((slide, p), k)| slide.source(p, k)).collect()
    }

    /// `read` of where `tap` is in the image, or `padding` if that is outside it.
    pub fn read_at(
        &self,
        [place, tap]: [&[Dim]; 2],
        padding: Scalar,
        read: impl FnOnce(&[Dim]) -> Expr,
    ) -> Expr {
        let at = self.source(place, tap);
        let inside = Cond::all(self.0.iter().zip(&at).map(|(slide, i)| i.within(&slide.size)));
        Expr::choose(inside, read(&at), Expr::Const(padding))
    }

    /// The sum of `read(place, tap)` over every pair that falls on the image's element `at`.
    pub fn overlap_sum(
        &self,
        s: &Scope,
        at: &[Dim],
        zero: Scalar,
        read: &dyn Fn(&[Dim], &[Dim]) -> Expr,
    ) -> Expr {
        // Without dilation, only every `stride`th tap can fall there, and no others are tried.
        let step = |slide: &WindowAxis| if slide.dilation == 1 { slide.stride } else { 1 };
        let tries: Vec<Dim> =
            self.0.iter().map(|slide| slide.kernel.ceil_div(step(slide))).collect();
        s.reduce_all(Binary::Add, &tries, &|attempt| {
            let (mut place, mut tap, mut falls) = (Vec::new(), Vec::new(), Cond::TRUE);
            for ((slide, i), attempt) in self.0.iter().zip(at).zip(attempt) {
                let padded = i + &slide.pads[0];
                let k = padded.modulo(step(slide)) + attempt * step(slide);
                let start = padded - &k * slide.dilation;
                let p = start.floor_div(slide.stride);
                falls = falls
                    & start.equals(&p * slide.stride)
                    & p.within(&slide.count)
                    & k.lt(&slide.kernel);
                place.push(p);
                tap.push(k);
            }
            Expr::choose(falls, read(&place, &tap), Expr::Const(zero))
        })
    }
}
