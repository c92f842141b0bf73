//! Joins requests of different lengths into one padded batch, of which the model computes only the real tokens.

use anyshape_core::AlignedBytes;

use crate::{Model, Outputs, Port, Result, Size, Tensor};

pub struct Packer {
    /// The position of the mask among the inputs.
    pub mask: usize,
}

pub struct Request {
    pub inputs: Vec<Tensor>,
    /// Its items, and the positions in each.
    pub sizes: [usize; 2],
}

impl Packer {
    /// The items and positions of a request that can be joined: it fits the model, and its mask has only 0
    /// and 1 and starts each item with a 1. Appending padding could change the results of any other.
    pub fn sizes_of(&self, model: &Model, inputs: &[Tensor]) -> Option<[usize; 2]> {
        let (ports, mask) = (&model.internals.interface.inputs, &inputs[self.mask]);
        let &[items @ (1..), positions @ (1..)] = mask.shape() else { return None };
        let sizes = [items, positions];
        let fits = |(tensor, port): (&Tensor, &Port)| {
            let size = |(axis, size): (usize, &Size)| {
                if let Size::Fixed(size) = size { *size } else { sizes[axis.min(1)] }
            };
            let shape = port.shape().unwrap_or_default().iter().enumerate().map(size);
            Some(tensor.dtype()) == port.dtype()
                && shape.eq(tensor.shape().iter().copied())
                && !tensor.is_on_device()
        };
        let is_regular = |(at, value): (usize, anyshape_core::Scalar)| {
            value.to_f64() == 1.0 || value.to_f64() == 0.0 && at % positions != 0
        };
        let can_join = inputs.len() == ports.len() && inputs.iter().zip(ports).all(fits);
        (can_join && mask.scalars().enumerate().all(is_regular)).then_some(sizes)
    }

    /// Whether the second axis of `port` is the positions.
    fn has_positions(&self, model: &Model, port: &Port) -> bool {
        let second = |port: &Port| port.shape().and_then(|shape| shape.get(1)).cloned();
        second(port) == second(&model.internals.interface.inputs[self.mask])
    }

    /// Runs `requests` as one batch, padded with zeros to the longest, and gives the outputs of each.
    pub fn call(&self, model: &Model, requests: &[&Request]) -> Result<Vec<Outputs>> {
        let interface = &model.internals.interface;
        let items: usize = requests.iter().map(|it| it.sizes[0]).sum();
        let longest = requests.iter().map(|it| it.sizes[1]).max().unwrap_or(0);
        let resized = |port: &Port, like: &Tensor, sizes: [usize; 2]| {
            let kept = 1 + usize::from(self.has_positions(model, port));
            let shape = [&sizes[..kept], &like.shape()[kept..]].concat();
            AlignedBytes::for_tensor(like.dtype(), &shape).map(|bytes| (bytes, shape))
        };
        let mut joined = Vec::new();
        for (position, port) in interface.inputs.iter().enumerate() {
            let first = &requests[0].inputs[position];
            let (mut bytes, shape) = resized(port, first, [items, longest])?;
            let (row, mut next) = (bytes.len() / items, 0);
            for Request { inputs, sizes: [count, _], .. } in requests {
                copy_rows(
                    inputs[position].as_bytes(),
                    &mut bytes[next * row..][..count * row],
                    *count,
                );
                next += count;
            }
            joined.push((port.name(), Tensor::from_aligned(first.dtype(), &shape, bytes)?));
        }
        let (outputs, mut next) = (model.run_arguments(interface.in_order(joined)?)?, 0);
        let cut = |request: &&Request| {
            let count = request.sizes[0];
            next += count;
            let part = |(port, (name, all)): (&Port, (&str, &Tensor))| {
                let ((mut bytes, shape), row) =
                    (resized(port, all, request.sizes)?, all.byte_len() / items);
                copy_rows(&all.as_bytes()[(next - count) * row..next * row], &mut bytes, count);
                Ok((name.to_owned(), Tensor::from_aligned(all.dtype(), &shape, bytes)?))
            };
            interface
                .outputs
                .iter()
                .zip(outputs.iter())
                .map(part)
                .collect::<Result<_>>()
                .map(Outputs)
        };
        requests.iter().map(cut).collect()
    }
}

/// Copies the start of each of `rows` rows, as much as both sides have.
fn copy_rows(from: &[u8], to: &mut [u8], rows: usize) {
    let (theirs, ours) = (from.len() / rows, to.len() / rows);
    for row in 0..rows {
        to[row * ours..][..ours.min(theirs)]
            .copy_from_slice(&from[row * theirs..][..ours.min(theirs)]);
    }
}
