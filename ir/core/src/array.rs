//! Conversions between tensors and `ndarray`'s arrays.

use ndarray::{Array, ArrayBase, ArrayView, ArrayViewD, Data, Dimension};

use crate::{Element, Tensor, TensorError};

/// Copies the elements, in any layout.
impl<S: Data<Elem: Element>, D: Dimension> TryFrom<&ArrayBase<S, D>> for Tensor {
    type Error = TensorError;

    fn try_from(array: &ArrayBase<S, D>) -> Result<Self, TensorError> {
        let rows = array.as_standard_layout();
        Tensor::new(array.shape(), rows.as_slice().expect("the layout is standard"))
    }
}

/// Copies the elements, in any layout.
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = TensorError;

    fn try_from(array: Array<T, D>) -> Result<Self, TensorError> {
        Self::try_from(&array)
    }
}

/// Borrows the elements, which must be of type `T`. The rank must fit `D`.
impl<'t, T: Element, D: Dimension> TryFrom<&'t Tensor> for ArrayView<'t, T, D> {
    type Error = TensorError;

    fn try_from(tensor: &'t Tensor) -> Result<Self, TensorError> {
        let view = ArrayViewD::from_shape(tensor.shape(), tensor.as_slice()?);
        let shape = || TensorError::Array { shape: tensor.shape().to_vec(), rank: D::NDIM };
        view.and_then(ArrayViewD::into_dimensionality).map_err(|_| shape())
    }
}

/// Copies the elements, which must be of type `T`. The rank must fit `D`.
impl<T: Element, D: Dimension> TryFrom<&Tensor> for Array<T, D> {
    type Error = TensorError;

    fn try_from(tensor: &Tensor) -> Result<Self, TensorError> {
        ArrayView::<T, D>::try_from(tensor).map(|view| view.to_owned())
    }
}
