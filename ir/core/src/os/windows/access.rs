//! Windows's access control lists: a folder for this user alone, and who may write a file.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::path::Path;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::{GENERIC_ALL, GENERIC_WRITE, LocalFree};
use windows_sys::Win32::Security::Authorization::{GetSecurityInfo, SE_FILE_OBJECT};
use windows_sys::Win32::Security::*;
use windows_sys::Win32::Storage::FileSystem::*;
use windows_sys::Win32::System::SystemServices::{
    ACCESS_ALLOWED_ACE_TYPE, ACCESS_DENIED_ACE_TYPE, SECURITY_DESCRIPTOR_REVISION,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

use crate::cancel::Finally;

/// The rights by which a file's contents, or a folder's files, can be changed.
const WRITING: u32 = FILE_WRITE_DATA
    | FILE_APPEND_DATA
    | FILE_DELETE_CHILD
    | DELETE
    | WRITE_DAC
    | WRITE_OWNER
    | GENERIC_WRITE
    | GENERIC_ALL;

/// Aligned room for a structure with one security identifier (SID), which takes at most 68 bytes.
type Room = [u64; 16];

fn checked(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Calls `work` with the SID of this process's user.
fn with_user<T>(work: impl FnOnce(PSID) -> io::Result<T>) -> io::Result<T> {
    let (mut token, mut room, mut len) = (null_mut(), Room::default(), 0);
    // SAFETY: the token is ours to close, and the call writes a `TOKEN_USER` within the given size.
    unsafe {
        checked(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut token))?;
        let (_token, user) = (OwnedHandle::from_raw_handle(token), room.as_mut_ptr().cast::<TOKEN_USER>());
        checked(GetTokenInformation(token, TokenUser, user.cast(), size_of::<Room>() as u32, &mut len))?;
        work((*user).User.Sid)
    }
}

/// Creates a folder that inherits no rights, and gives all of them to this user.
pub fn create_folder(path: &Path) -> io::Result<()> {
    let name: Vec<u16> = std::path::absolute(path)?.as_os_str().encode_wide().chain([0]).collect();
    let (mut room, mut descriptor) = (Room::default(), SECURITY_DESCRIPTOR::default());
    let (list, descriptor) = (room.as_mut_ptr().cast::<ACL>(), (&raw mut descriptor).cast::<c_void>());
    // SAFETY: each call gets memory of the size that it is told, which outlives the last one.
    with_user(|user| unsafe {
        let passed_on = OBJECT_INHERIT_ACE | CONTAINER_INHERIT_ACE;
        checked(InitializeAcl(list, size_of::<Room>() as u32, ACL_REVISION))?;
        checked(AddAccessAllowedAceEx(list, ACL_REVISION, passed_on, FILE_ALL_ACCESS, user))?;
        checked(InitializeSecurityDescriptor(descriptor, SECURITY_DESCRIPTOR_REVISION))?;
        checked(SetSecurityDescriptorDacl(descriptor, 1, list, 0))?;
        checked(SetSecurityDescriptorControl(descriptor, SE_DACL_PROTECTED, SE_DACL_PROTECTED))?;
        let attributes = SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: descriptor,
            bInheritHandle: 0,
        };
        checked(CreateDirectoryW(name.as_ptr(), &attributes))
    })
}

pub fn is_private(file: &File) -> bool {
    let (mut owner, mut list, mut descriptor) = (null_mut(), null_mut(), null_mut());
    let (handle, parts) = (file.as_raw_handle(), OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION);
    // SAFETY: the owner and the list point into the descriptor, which is freed last. An entry is read as one
    // that allows access only if its header says so.
    let check = |user| unsafe {
        let failure = GetSecurityInfo(handle, SE_FILE_OBJECT, parts, &mut owner, null_mut(), &mut list, null_mut(), &mut descriptor);
        let _free = Finally(|| _ = LocalFree(descriptor));
        let is_trusted = |sid| {
            let powers = [WinLocalSystemSid, WinBuiltinAdministratorsSid, WinCreatorOwnerSid, WinCreatorOwnerRightsSid];
            EqualSid(sid, user) != 0 || powers.into_iter().any(|it| IsWellKnownSid(sid, it) != 0)
        };
        let is_harmless = |position: u16| {
            let mut entry = null_mut::<c_void>();
            GetAce(list, position.into(), &mut entry) != 0
                && match u32::from((*entry.cast::<ACE_HEADER>()).AceType) {
                    ACCESS_ALLOWED_ACE_TYPE => {
                        let entry = entry.cast::<ACCESS_ALLOWED_ACE>();
                        (*entry).Mask & WRITING == 0 || is_trusted((&raw mut (*entry).SidStart).cast())
                    }
                    kind => kind == ACCESS_DENIED_ACE_TYPE,
                }
        };
        // With no list, everyone has every right.
        let is_known = failure == 0 && !owner.is_null() && !list.is_null();
        Ok(is_known && is_trusted(owner) && (0..(*list).AceCount).all(is_harmless))
    };
    with_user(check).unwrap_or(false)
}
