//! Imports and exports tensors through DLPack.

use std::ffi::{CStr, c_void};
use std::ptr::null;

use anyshape::{DType, Error, ErrorKind, Result, Tensor};
use anyshape_runtime::unstable::exchange::{self, Loan};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::gil::{self, exception};
use crate::model::NativeModel;

/// `kDLCPU`.
const CPU: i32 = 1;

/// `kDLCUDA`.
pub const CUDA: i32 = 2;

/// The names of a capsule before and after a consumer takes ownership of its tensor.
const OFFERED: &CStr = c"dltensor";
const TAKEN: &CStr = c"used_dltensor";

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
struct DlTensor {
    data: usize,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct DlManagedTensor {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: Deleter,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct DlManagedTensorVersioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: DlTensor,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// `DLPackExchangeAPI`, the C functions that a tensor type may offer in place of Python's protocol.
#[repr(C)]
struct DlExchangeApi {
    version: [u32; 2],
    unused: [usize; 2],
    take: unsafe extern "C" fn(*mut ffi::PyObject, &mut *mut DlManagedTensorVersioned) -> i32,
    also_unused: [usize; 2],
    stream: unsafe extern "C" fn(i32, i32, &mut usize) -> i32,
}

/// DLPack's code for an element type. Types narrower than a byte have none, since DLPack packs them
/// and anyshape does not.
fn code(dtype: DType) -> Option<u8> {
    use DType::*;
    Some(match dtype {
        I8 | I16 | I32 | I64 => 0,
        U8 | U16 | U32 | U64 => 1,
        F16 | F32 | F64 => 2,
        BF16 => 4,
        Bool => 6,
        _ => return None,
    })
}

/// Owns another library's tensor, and calls its deleter when dropped.
struct ImportedTensor(*mut c_void, Deleter);

// SAFETY: DLPack lets any thread call the deleter, and the pointer has no other use.
unsafe impl Send for ImportedTensor {}
// SAFETY: a shared reference gives no access to the pointer.
unsafe impl Sync for ImportedTensor {}

impl Drop for ImportedTensor {
    fn drop(&mut self) {
        // SAFETY: the owner of a DLPack tensor must call its deleter exactly once, and this is that
        // call.
        self.1.inspect(|delete| unsafe { delete(self.0) });
    }
}

/// Takes ownership of the tensor in `capsule`.
fn take(capsule: &Bound<'_, PyAny>) -> PyResult<(DlTensor, ImportedTensor)> {
    // SAFETY: `PyCapsule_GetPointer` checks the object's type and name, and by DLPack's protocol a
    // capsule of that name holds a valid `DLManagedTensor`. Renaming it passes ownership to
    // `ImportedTensor`.
    unsafe {
        let address = ffi::PyCapsule_GetPointer(capsule.as_ptr(), OFFERED.as_ptr());
        let managed =
            address.cast::<DlManagedTensor>().as_ref().ok_or_else(|| PyErr::fetch(capsule.py()))?;
        ffi::PyCapsule_SetName(capsule.as_ptr(), TAKEN.as_ptr());
        Ok((managed.tensor, ImportedTensor(address, managed.deleter)))
    }
}

/// Takes ownership of the GPU's tensor in `capsule`. The inner error says why it cannot be used.
pub fn import(capsule: &Bound<'_, PyAny>) -> PyResult<Result<Tensor>> {
    let (tensor, taken) = take(capsule)?;
    // SAFETY: `taken` owns the tensor that is described.
    Ok(unsafe { borrow(capsule.py(), tensor, 0, taken) })
}

/// Whether `object` is a capsule whose tensor nobody has taken.
pub fn is_capsule(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: `PyCapsule_IsValid` accepts any object.
    unsafe { ffi::PyCapsule_IsValid(object.as_ptr(), OFFERED.as_ptr()) == 1 }
}

/// Another library's dense tensor in the host's memory.
pub struct HostTensor {
    /// It shares that memory, so it must not outlive `_owner`.
    lent: Tensor,
    _owner: ImportedTensor,
}

impl HostTensor {
    pub fn take(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (it, owner) = take(capsule)?;
        // SAFETY: `owner` keeps the description and the elements valid. As with any extension, the user must not
        // write to them during a call.
        let lend = || unsafe {
            if it.device[0] != CPU {
                return Err(Error::new(ErrorKind::Inputs, "the tensor is not on the CPU"));
            }
            let (dtype, shape) = layout(it)?;
            let bytes = match shape.iter().product::<usize>() * dtype.size() {
                0 => &[],
                length => {
                    std::slice::from_raw_parts((it.data + it.offset as usize) as *const u8, length)
                }
            };
            // A view can give a bool any byte value, and kernels need 0 or 1.
            Ok(match dtype == DType::Bool && bytes.iter().fold(0, |all, byte| all | byte) > 1 {
                true => Tensor::from_bytes(dtype, &shape, bytes)?,
                false => Tensor::borrowed(dtype, &shape, bytes)?,
            })
        };
        Ok(Self { lent: lend().map_err(|error| exception(capsule.py(), error))?, _owner: owner })
    }

    pub fn copy(&self, py: Python<'_>) -> PyResult<Tensor> {
        self.lent.clone().detached().map_err(|error| exception(py, error))
    }
}

/// Runs `model` on tensors of the host, in the order of its inputs. Both they and the results are in capsules, and
/// none is copied.
#[pyfunction]
pub fn run_capsules<'py>(
    py: Python<'py>,
    model: &NativeModel,
    capsules: Vec<Bound<'py, PyAny>>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let taken: Vec<HostTensor> = capsules.iter().map(HostTensor::take).collect::<PyResult<_>>()?;
    // The call consumes these clones, and copies any input that it keeps or returns.
    let inputs =
        model.0.inputs().iter().zip(&taken).map(|(port, it)| (port.name(), it.lent.clone()));
    let inputs = Vec::from_iter(inputs);
    let outputs = gil::released(py, None, || model.0.run(inputs))?;
    let give = |(_, mut tensor): (_, Tensor)| {
        // The consumer may write to it.
        if !tensor.is_exclusive() {
            let copy = Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.as_bytes());
            tensor = copy.map_err(|error| exception(py, error))?;
        }
        let unfit = || Err(gil::unfit_input(py, format!("DLPack cannot describe {tensor}")));
        export(py, &tensor).unwrap_or_else(unfit)
    };
    outputs.into_iter().map(give).collect()
}

/// Imports `value` through its type's C exchange API, if it has one, is on a GPU and needs no
/// conversion. With PyTorch, that takes a tenth of the time of `__dlpack__`.
pub fn exchange(value: &Bound<'_, PyAny>) -> Option<Tensor> {
    let py = value.py();
    let table = value.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__")).ok()??;
    // DLPack cannot describe a tensor that PyTorch has negated lazily.
    if value.call_method0(intern!(py, "is_neg")).is_ok_and(|it| it.is_truthy().unwrap_or(true)) {
        return None;
    }
    let (mut managed, mut stream) = (std::ptr::null_mut(), 0);
    // SAFETY: by DLPack's protocol, a capsule of this name holds the exchange table, whose version
    // is checked before use. A successful `take` returns a valid tensor, which `ImportedTensor` then owns.
    let mut take = || unsafe {
        let table = ffi::PyCapsule_GetPointer(table.as_ptr(), c"dlpack_exchange_api".as_ptr());
        let table = table.cast::<DlExchangeApi>().as_ref().filter(|table| table.version[0] == 1)?;
        let &DlManagedTensorVersioned { deleter, tensor, .. } =
            ((table.take)(value.as_ptr(), &mut managed) == 0).then(|| &*managed)?;
        let (taken, [kind, device]) = (ImportedTensor(managed.cast(), deleter), tensor.device);
        (kind == CUDA && (table.stream)(kind, device, &mut stream) == 0)
            .then(|| borrow(py, tensor, stream, taken).ok())?
    };
    // On a failure, clear the exception. The caller falls back on `__dlpack__`, which reports the
    // cause.
    take().or_else(|| PyErr::take(py).and(None))
}

/// Wraps a DLPack tensor, after waiting for `stream`.
///
/// # Safety
///
/// `it` must describe the tensor that `taken` owns, and `stream` must be 0 or a live CUDA stream.
unsafe fn borrow(
    py: Python<'_>,
    it: DlTensor,
    stream: usize,
    taken: ImportedTensor,
) -> Result<Tensor> {
    // SAFETY: the caller vouches for the description.
    let (dtype, shape) = unsafe { layout(it) }?;
    let place = (it.device[1] as usize, it.data as u64 + it.offset, stream);
    // SAFETY: `borrow` needs a live stream and memory that holds the elements, which the caller
    // vouches for and `taken` keeps alive. As with any extension, the user must not write to it
    // during a call.
    py.detach(|| unsafe { exchange::borrow(place, dtype, &shape, taken) })
}

/// The element type and the shape of a tensor that is dense in C order.
///
/// # Safety
///
/// `it` must describe a live tensor.
unsafe fn layout(it: DlTensor) -> Result<(DType, Vec<usize>)> {
    let [sizes, strides] = [it.shape, it.strides].map(|start| {
        if start.is_null() {
            &[]
        } else {
            // SAFETY: in a valid DLPack tensor, each of these arrays that is not null has `rank`
            // entries.
            unsafe { std::slice::from_raw_parts(start, it.rank as usize) }
        }
    });
    let unfit = |why: &str| Error::new(ErrorKind::Inputs, why);
    let is_ours = |dtype: &DType| {
        (code(*dtype), 8 * dtype.size(), 1) == (Some(it.code), it.bits.into(), it.lanes)
    };
    let dtype = DType::ALL
        .iter()
        .copied()
        .find(is_ours)
        .ok_or_else(|| unfit("its element type is not supported"))?;
    let is_dense = |axis: usize| {
        sizes[axis] == 1 || strides[axis] == sizes[axis + 1..].iter().product::<i64>()
    };
    if !sizes.contains(&0) && !(0..strides.len()).all(is_dense) {
        return Err(unfit("the tensor must be dense in C order"));
    }
    let shape: Vec<usize> = sizes.iter().map(|&size| size as usize).collect();
    Ok((dtype, shape))
}

/// An exported tensor. `managed` comes first, so that its address is also the whole struct's.
#[repr(C)]
struct ExportedTensor {
    managed: DlManagedTensor,
    layout: Vec<i64>,
    loan: Loan,
}

/// A capsule that shares the tensor's memory, unless DLPack cannot describe it.
pub fn export<'py>(py: Python<'py>, tensor: &Tensor) -> Option<PyResult<Bound<'py, PyAny>>> {
    unsafe extern "C" fn delete(managed: *mut c_void) {
        // SAFETY: the pointer is the box made below, and DLPack's consumer calls the deleter once.
        drop(unsafe { Box::from_raw(managed.cast::<ExportedTensor>()) });
    }
    unsafe extern "C" fn unless_taken(capsule: *mut ffi::PyObject) {
        // SAFETY: Python passes a live capsule. While it has its first name, no consumer has taken
        // the tensor, so the capsule must delete it.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, OFFERED.as_ptr()) == 1 {
                delete(ffi::PyCapsule_GetPointer(capsule, OFFERED.as_ptr()));
            }
        }
    }
    let (device, data) = match tensor.is_on_device() {
        true => {
            exchange::locate(tensor).map(|(number, at)| ([CUDA, number as i32], at as usize))?
        }
        false => ([CPU, 0], tensor.start().expose_provenance()),
    };
    let sizes = tensor.shape();
    let strides = (0..sizes.len())
        .map(|axis| sizes[axis + 1..].iter().fold(1, |all: usize, &n| all.saturating_mul(n)));
    let layout: Vec<i64> = sizes.iter().copied().chain(strides).map(|n| n as i64).collect();
    let [shape, strides] = [0, sizes.len()]
        .map(|start| layout.get(start).map_or(null(), |_| layout[start..].as_ptr()));
    let described = DlTensor {
        data,
        device,
        rank: sizes.len() as i32,
        code: code(tensor.dtype())?,
        bits: 8 * tensor.dtype().size() as u8,
        lanes: 1,
        shape,
        strides,
        offset: 0,
    };
    let managed =
        DlManagedTensor { tensor: described, context: std::ptr::null_mut(), deleter: Some(delete) };
    let lent =
        Box::into_raw(Box::new(ExportedTensor { managed, layout, loan: Loan(tensor.clone()) }));
    // SAFETY: `PyCapsule_New` needs a name that outlives the capsule, and this one is static. It
    // returns a new reference or null, and the capsule then owns the box.
    Some(unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyCapsule_New(lent.cast(), OFFERED.as_ptr(), Some(unless_taken)),
        )
    })
}
