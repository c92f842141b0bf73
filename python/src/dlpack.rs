//! Imports and exports GPU tensors through DLPack.

use std::ffi::{CStr, c_void};
use std::ptr::null;

use anyshape::{DType, Error, ErrorKind, Result, Tensor};
use anyshape_runtime::unstable::exchange::{self, Loan};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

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

/// Takes ownership of the tensor in `capsule`. The inner error says why it cannot be used.
pub fn import(capsule: &Bound<'_, PyAny>) -> PyResult<Result<Tensor>> {
    // SAFETY: `PyCapsule_GetPointer` checks the object's type and name, and by DLPack's protocol a
    // capsule of that name holds a valid `DLManagedTensor`. Renaming it passes ownership to
    // `ImportedTensor`.
    unsafe {
        let address = ffi::PyCapsule_GetPointer(capsule.as_ptr(), OFFERED.as_ptr());
        let managed =
            address.cast::<DlManagedTensor>().as_ref().ok_or_else(|| PyErr::fetch(capsule.py()))?;
        ffi::PyCapsule_SetName(capsule.as_ptr(), TAKEN.as_ptr());
        Ok(borrow(capsule.py(), managed.tensor, 0, ImportedTensor(address, managed.deleter)))
    }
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
        return Err(unfit("a tensor on a GPU must be dense in C order"));
    }
    let shape: Vec<usize> = sizes.iter().map(|&size| size as usize).collect();
    let place = (it.device[1] as usize, it.data as u64 + it.offset, stream);
    // SAFETY: `borrow` needs a live stream and memory that holds the elements, which the caller
    // vouches for and `taken` keeps alive. As with any extension, the user must not write to it
    // during a call.
    py.detach(|| unsafe { exchange::borrow(place, dtype, &shape, taken) })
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
    let ((device, address), sizes) = (exchange::locate(tensor)?, tensor.shape());
    let strides = (0..sizes.len())
        .map(|axis| sizes[axis + 1..].iter().fold(1, |all: usize, &n| all.saturating_mul(n)));
    let layout: Vec<i64> = sizes.iter().copied().chain(strides).map(|n| n as i64).collect();
    let [shape, strides] = [0, sizes.len()]
        .map(|start| layout.get(start).map_or(null(), |_| layout[start..].as_ptr()));
    let described = DlTensor {
        data: address as usize,
        device: [CUDA, device as i32],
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
