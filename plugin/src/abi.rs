//! The Rust declarations of `include/anyshape_op.h`, which documents each field.

use std::ffi::{c_char, c_int, c_void};

pub const VERSION: u32 = 1;

pub const ENTRY_POINT: &str = "anyshape_op_register";

pub type Register = unsafe extern "C" fn(*const Host, *mut Registry) -> u32;
pub type Function = unsafe extern "C" fn(*const Host, *mut Call, *mut c_void) -> c_int;
pub type Work = unsafe extern "C" fn(*mut c_void, usize, usize, usize);

#[repr(C)]
pub struct Registry([u8; 0]);

#[repr(C)]
pub struct Call([u8; 0]);

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Tensor {
    pub dtype: i32,
    pub rank: usize,
    pub shape: *const usize,
    pub count: usize,
    pub data: *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Op {
    pub name: *const c_char,
    pub signature: *const c_char,
    pub shape: Option<Function>,
    pub run: Option<Function>,
    pub state: *mut c_void,
    pub destroy: Option<unsafe extern "C" fn(*mut c_void)>,
}

#[repr(C)]
pub struct Host {
    pub version: u32,
    pub add: unsafe extern "C" fn(*mut Registry, *const Op),
    pub refuse: unsafe extern "C" fn(*mut Registry, *const c_char),
    pub input_count: unsafe extern "C" fn(*mut Call) -> usize,
    pub input: unsafe extern "C" fn(*mut Call, usize, *mut Tensor) -> c_int,
    pub attribute_name: unsafe extern "C" fn(*mut Call, usize) -> *const c_char,
    pub attribute: unsafe extern "C" fn(*mut Call, *const c_char, *mut Tensor) -> c_int,
    pub fail: unsafe extern "C" fn(*mut Call, *const c_char) -> c_int,
    pub set_signature: unsafe extern "C" fn(*mut Call, *const c_char) -> c_int,
    pub output_count: unsafe extern "C" fn(*mut Call) -> usize,
    pub set_size: unsafe extern "C" fn(*mut Call, *const c_char, usize) -> c_int,
    pub output: unsafe extern "C" fn(*mut Call, usize, *mut Tensor) -> c_int,
    pub scratch: unsafe extern "C" fn(*mut Call, usize) -> *mut c_void,
    pub threads: unsafe extern "C" fn(*mut Call) -> usize,
    pub parallel: unsafe extern "C" fn(*mut Call, usize, Work, *mut c_void),
    pub call_number: unsafe extern "C" fn(*mut Call) -> u64,
}
