//! A model's inputs and outputs as its file declares them, and the tensors that encode each.

use anyshape_core::DType;
use anyshape_graph::{Graph, NodeId};
use anyshape_program::values::ValueKind;

use crate::list::Item;
use crate::value::{Form, Value};
use crate::{proto, tensor};

/// The name that stands for a size with neither a value nor a name.
pub const UNNAMED: &str = "?";

/// An input or output as the file declares it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declared {
    /// Its name.
    pub name: String,
    /// Its structure. An untyped one counts as a tensor.
    pub kind: ValueKind,
    /// The type of its elements, if they are numbers of a supported type.
    pub dtype: Option<DType>,
    /// Each size of the tensor or of a sequence's items, as a number, a name, or `?`. `None` if the
    /// rank is not declared.
    pub shape: Option<Vec<String>>,
}

/// The kind of a type and the type of its innermost tensors, or why it is not supported.
pub fn kind_of<'t>(
    ty: &'t proto::Type,
) -> Result<(ValueKind, Option<&'t proto::TensorType>), String> {
    use ValueKind::*;
    let inner = |inner: &'t Option<Box<_>>| inner.as_deref().map_or(Ok((Tensor, None)), kind_of);
    let unsupported = |kind: ValueKind| Err(format!("it is {kind}, which is not supported"));
    match ty {
        proto::Type { tensor: Some(tensor), .. } => match tensor.elem_type {
            tensor::STRING => Ok((Strings, Some(tensor))),
            0 => Ok((Tensor, Some(tensor))),
            code => tensor::dtype(code.into()).map(|_| (Tensor, Some(tensor))),
        },
        proto::Type { sequence: Some(sequence), .. } => match inner(&sequence.elem_type)? {
            (item @ (Sequence(_) | Optional(_)), _) => unsupported(Sequence(item.into())),
            (item, tensor) => Ok((Sequence(item.into()), tensor)),
        },
        proto::Type { optional: Some(optional), .. } => match inner(&optional.elem_type)? {
            (held @ Optional(_), _) => unsupported(Optional(held.into())),
            (held, tensor) => Ok((Optional(held.into()), tensor)),
        },
        proto::Type { map: Some(map), .. } => {
            let keys = if map.key_type == tensor::STRING { Strings } else { Tensor }.into();
            match inner(&map.value_type)? {
                (values @ (Tensor | Strings), tensor) => {
                    Ok((Map { keys, values: values.into() }, tensor))
                }
                _ => Err("it is a map whose values are not tensors, which is not supported".into()),
            }
        }
        proto::Type { sparse_tensor: Some(()), .. } => Err("it is a sparse tensor".into()),
        _ => Ok((Tensor, None)),
    }
}

impl Declared {
    pub(crate) fn of(value: &proto::ValueInfo) -> Self {
        let (kind, ty) = value.ty.as_ref().and_then(|ty| kind_of(ty).ok()).unwrap_or_default();
        let size = |size: &proto::Size| match (size.value, size.name.as_deref()) {
            (Some(value @ 0..), _) => value.to_string(),
            // A name that reads as a number would otherwise fix the size.
            (_, Some(name)) if !name.is_empty() && name.parse::<i64>().is_err() => name.to_owned(),
            _ => UNNAMED.to_owned(),
        };
        let shape = ty.and_then(|ty| ty.shape.as_ref());
        Self {
            name: value.name.clone(),
            kind,
            dtype: ty.and_then(|ty| tensor::dtype(ty.elem_type.into()).ok()),
            shape: shape.map(|shape| shape.dim.iter().map(size).collect()),
        }
    }

    /// The tensors that encode it.
    pub fn tensors(&self) -> Vec<Declared> {
        let types = self.types(&self.kind, self.dtype, self.shape.clone());
        let tensor =
            |(name, (dtype, shape))| Declared { name, kind: ValueKind::Tensor, dtype, shape };
        self.kind.tensor_names(&self.name).into_iter().zip(types).map(tensor).collect()
    }

    fn types(
        &self,
        kind: &ValueKind,
        dtype: Option<DType>,
        shape: Option<Vec<String>>,
    ) -> Vec<(Option<DType>, Option<Vec<String>>)> {
        let open = |rank| Some(vec![UNNAMED.to_owned(); rank]);
        let map = |keys, values, rank| {
            [self.types(values, dtype, open(rank)), self.types(keys, Some(DType::I64), open(1))]
                .concat()
        };
        match kind {
            ValueKind::Tensor => vec![(dtype, shape)],
            ValueKind::Strings => vec![(Some(DType::I64), shape), (Some(DType::U8), open(1))],
            ValueKind::Map { keys, values } => map(keys, values, 1),
            ValueKind::Sequence(item) if let ValueKind::Map { keys, values } = &**item => {
                map(keys, values, 2)
            }
            ValueKind::Sequence(item) => {
                let rank = shape.map_or(UNNAMED.to_owned(), |shape| shape.len().to_string());
                let mut types = self.types(item, dtype, open(1));
                types.insert(1, (Some(DType::I64), Some(vec![UNNAMED.to_owned(), rank])));
                types
            }
            ValueKind::Optional(held) => {
                // An empty optional has no sizes, so it can share none with another input.
                let own =
                    |size: String| if size.parse::<u64>().is_ok() { size } else { UNNAMED.into() };
                let shape = shape.map(|sizes| sizes.into_iter().map(own).collect());
                [self.types(held, dtype, shape), vec![(Some(DType::Bool), open(0))]].concat()
            }
        }
    }

    /// Whether importing needs a rank that the declaration lacks.
    pub(crate) fn lacks_rank(&self) -> bool {
        self.shape.is_none() && !matches!(self.kind.held(), ValueKind::Map { .. })
    }

    /// The form of a value of this type, with a rank of 0 where none is declared.
    fn form(&self, kind: &ValueKind, dtype: Option<DType>, rank: usize) -> Form {
        let map = |keys, values, rank| Form::Map {
            values: self.form(values, dtype, rank).into(),
            keys: self.form(keys, None, 1).into(),
        };
        let item = Item { dtype: dtype.unwrap_or(DType::I64), sizes: vec![None; rank] };
        match kind {
            ValueKind::Tensor => Form::Tensor(item.dtype, rank),
            ValueKind::Strings => Form::Strings(Form::Tensor(DType::I64, rank).into()),
            ValueKind::Map { keys, values } => map(keys, values, 1),
            ValueKind::Sequence(inner) => match &**inner {
                ValueKind::Map { keys, values } => map(keys, values, 2),
                ValueKind::Strings => Form::Strings(Form::List(item).into()),
                _ => Form::List(item),
            },
            ValueKind::Optional(held) => Form::Optional(self.form(held, dtype, rank).into()),
        }
    }

    fn own_form(&self, kind: &ValueKind) -> Form {
        self.form(kind, self.dtype, self.shape.as_ref().map_or(0, Vec::len))
    }

    /// The value of this input, from the nodes of its [tensors](Self::tensors).
    pub(crate) fn value(&self, tensors: Vec<NodeId>) -> Value {
        self.own_form(&self.kind).value(&mut tensors.into_iter())
    }

    /// The form in which `value` is this output. `None` if it is of another kind.
    pub(crate) fn output_form(&self, g: &Graph, value: &Value) -> Option<Form> {
        self.widened(&self.kind, value.form(g, 0))
    }

    fn widened(&self, kind: &ValueKind, form: Form) -> Option<Form> {
        let declared = self.own_form(kind);
        Some(match (kind, form, &declared) {
            (ValueKind::Optional(_), Form::Absent, _) => declared,
            (ValueKind::Optional(held), Form::Optional(form), _) => {
                Form::Optional(self.widened(held, *form)?.into())
            }
            (ValueKind::Optional(held), form, _) => {
                Form::Optional(self.widened(held, form)?.into())
            }
            (ValueKind::Sequence(_), Form::Sequence(items), _) if items.is_empty() => declared,
            (_, Form::Sequence(items), Form::List(_)) => Form::List(Item::join_all(items.iter())?),
            (ValueKind::Sequence(_), Form::Strings(form), Form::Strings(_)) => {
                let numbers = ValueKind::Sequence(ValueKind::Tensor.into());
                Form::Strings(self.widened(&numbers, *form)?.into())
            }
            (ValueKind::Strings, Form::Strings(form), _) => {
                Form::Strings(self.widened(&ValueKind::Tensor, *form)?.into())
            }
            (_, form @ Form::Tensor(..), Form::Tensor(..))
            | (_, form @ Form::List(_), Form::List(_)) => form,
            (_, form, Form::Map { .. }) if form == declared => form,
            _ => return None,
        })
    }
}
