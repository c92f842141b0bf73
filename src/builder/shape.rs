//! The ways to write a shape, and what they stand for in a graph.

use anyshape_core as ir;
use anyshape_graph::{NodeId, Result, ensure};

use super::Dim;
use super::state::State;
use crate::Size;

/// One size of a [`Shape`]: a number, a [`Dim`], or a name that an input gives an axis.
/// In an input and in a reshape, `-1` is a size that is left open.
#[derive(Clone, Debug)]
pub struct Extent(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Dim(Dim),
    Name(String),
}

impl<T: Into<Dim>> From<T> for Extent {
    fn from(size: T) -> Self {
        Self(Kind::Dim(size.into()))
    }
}

impl From<Size> for Extent {
    fn from(size: Size) -> Self {
        match size {
            Size::Fixed(size) => size.into(),
            Size::Symbolic(name) => Self(Kind::Name(name)),
            _ => (-1).into(),
        }
    }
}

impl From<&str> for Extent {
    fn from(name: &str) -> Self {
        Size::from(name).into()
    }
}

impl Extent {
    fn is_open(&self) -> bool {
        matches!(&self.0, Kind::Dim(size) if size.as_fixed() == Some(-1))
    }
}

/// A tuple, array, vector or slice of [`Extent`]s, such as `("batch", &n + 1, 64)` or `[3, 3]`.
pub trait Shape: sealed::Shape {
    /// What [`Graph::compute`](super::Graph::compute) passes to its closure: an array of indices for
    /// a tuple or an array, and a slice for the others.
    type Index<'a>;

    #[doc(hidden)]
    fn index(indices: &[Dim]) -> Self::Index<'_>;
}

mod sealed {
    pub trait Shape {
        fn extents(self) -> Vec<super::Extent>;
    }
}

/// Calls a macro for each length of tuple, with a type and a variable for each field.
macro_rules! for_tuples {
    ($each:ident) => {
        $each!(0:);
        $each!(1: A a);
        $each!(2: A a B b);
        $each!(3: A a B b C c);
        $each!(4: A a B b C c D d);
        $each!(5: A a B b C c D d E e);
        $each!(6: A a B b C c D d E e F f);
    };
}

pub(super) use for_tuples;

macro_rules! tuple {
    ($rank:literal: $($type:ident $field:ident)*) => {
        impl<$($type: Into<Extent>),*> sealed::Shape for ($($type,)*) {
            fn extents(self) -> Vec<Extent> {
                let ($($field,)*) = self;
                vec![$($field.into()),*]
            }
        }

        impl<$($type: Into<Extent>),*> Shape for ($($type,)*) {
            type Index<'a> = [&'a Dim; $rank];

            fn index(indices: &[Dim]) -> Self::Index<'_> {
                std::array::from_fn(|axis| &indices[axis])
            }
        }
    };
}

for_tuples!(tuple);

impl<T: Into<Extent>, const N: usize> sealed::Shape for [T; N] {
    fn extents(self) -> Vec<Extent> {
        self.map(T::into).into()
    }
}

impl<T: Into<Extent>, const N: usize> Shape for [T; N] {
    type Index<'a> = [&'a Dim; N];

    fn index(indices: &[Dim]) -> Self::Index<'_> {
        std::array::from_fn(|axis| &indices[axis])
    }
}

macro_rules! lists {
    ($($list:ty),*) => {$(
        impl<T: Into<Extent> + Clone> sealed::Shape for $list {
            fn extents(self) -> Vec<Extent> {
                self.iter().cloned().map(T::into).collect()
            }
        }

        impl<T: Into<Extent> + Clone> Shape for $list {
            type Index<'a> = &'a [Dim];

            fn index(indices: &[Dim]) -> &[Dim] {
                indices
            }
        }
    )*};
}

lists!(Vec<T>, &Vec<T>, &[T]);

impl State {
    fn extent(&mut self, extent: &Extent) -> Result<ir::Dim> {
        match &extent.0 {
            Kind::Dim(size) => self.size(size),
            Kind::Name(name) => self.named(name),
        }
    }

    pub fn resolve(&mut self, shape: impl Shape) -> Result<Vec<ir::Dim>> {
        shape.extents().iter().map(|extent| self.extent(extent)).collect()
    }

    /// A shape for the elements of `x`, with any open size worked out.
    pub fn resolve_for(&mut self, x: NodeId, shape: impl Shape) -> Result<Vec<ir::Dim>> {
        let mut extents = shape.extents();
        let Some(open) = extents.iter().position(Extent::is_open) else {
            return self.resolve(extents);
        };
        extents.remove(open);
        ensure!(self, !extents.iter().any(Extent::is_open), "only one size can be left open");
        let mut sizes = self.resolve(extents)?;
        sizes.insert(open, self.remaining_size(x, &sizes)?);
        Ok(sizes)
    }

    /// The shape of a new input, with a symbol for each new name and each open size.
    pub fn declare(&mut self, input: &str, shape: impl Shape) -> Result<Vec<ir::Dim>> {
        let first_from_data = self.ids().map(|id| self[id].op.binds()).find(|all| !all.is_empty());
        let known = first_from_data.map_or(usize::MAX, |binds| binds.start);
        let late = "the input must be added before anything whose size depends on data";
        let mut sizes = Vec::new();
        for (axis, extent) in shape.extents().into_iter().enumerate() {
            let new = match &extent.0 {
                Kind::Name(name) => (!self.names.contains_key(name)).then(|| name.clone()),
                Kind::Dim(_) => extent.is_open().then(|| format!("{input}_{axis}")),
            };
            let size = match new {
                Some(name) => {
                    ensure!(self, known == usize::MAX, "{late}");
                    let size = ir::Dim::from(self.symbol(&name));
                    if !extent.is_open() {
                        self.names.insert(name, size.clone());
                    }
                    size
                }
                None => self.extent(&extent)?,
            };
            ensure!(self, size.syms_needed() <= known, "{late}");
            self.need(size.ge(0), "a size cannot be negative")?;
            sizes.push(size);
        }
        Ok(sizes)
    }
}
