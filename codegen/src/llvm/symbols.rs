//! Stands in for LLVM's C functions at link time.
//!
//! inkwell calls them as if the library were linked. Each is defined here as a jump through a slot
//! that [`bind`] fills, so a program starts without LLVM. If new code needs another function, the
//! linker names it; add it to the list, and take it out of that in `unused.rs`.
//!
//! The stubs have LLVM's own names, so a binary that links this crate cannot also link LLVM: a
//! static LLVM gives duplicate symbols, and calls meant for a shared one would reach the stubs.

use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::Library;

/// The assembly that jumps to the address in the static that is operand 0.
macro_rules! jump_through {
    () => {
        cfg_select! {
            target_arch = "x86_64" => { "jmp qword ptr [rip + {0}]" }
            target_vendor = "apple" => { "adrp x16, {0}@PAGE\n ldr x16, [x16, {0}@PAGEOFF]\n br x16" }
            _ => { "adrp x16, {0}\n ldr x16, [x16, :lo12:{0}]\n br x16" }
        }
    };
}

/// The directive that keeps a symbol from other shared objects. On Windows and macOS they bind only to the
/// library that they were linked with.
macro_rules! hide {
    ($name:ident) => {
        cfg_select! {
            target_os = "linux" => { concat!(".hidden ", stringify!($name)) }
            _ => { "" }
        }
    };
}

macro_rules! forwarded {
    ($($name:ident)*) => {
        $(
            #[expect(non_snake_case)]
            mod $name {
                pub(super) static SLOT: super::AtomicPtr<()> =
                    super::AtomicPtr::new(super::unbound as *mut ());

                // SAFETY: a jump leaves registers and stack as they are, so it fits any signature,
                // and the slot always holds a function. `no_mangle` needs the name not to displace
                // another definition: the symbol is hidden, so no other shared object binds to it.
                // The module comment covers other users of LLVM within the same binary.
                #[unsafe(naked)]
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $name() {
                    std::arch::naked_asm!(hide!($name), jump_through!(), sym SLOT)
                }
            }
        )*

        static SLOTS: &[(&str, &AtomicPtr<()>)] = &[$((stringify!($name), &$name::SLOT)),*];
    };
}

/// The target of every stub until [`bind`] succeeds.
pub(super) extern "C" fn unbound() -> ! {
    eprintln!("an LLVM function was called before anyshape had opened libLLVM");
    std::process::abort()
}

/// Points every stub at `library`. If it lacks a function, returns that name and changes no stub.
pub(super) fn bind(library: &'static Library) -> Result<(), &'static str> {
    let find = |&(name, _): &(&'static str, _)| {
        // SAFETY: `get` needs the symbol's true type, and any symbol can be read as an address. The
        // library is borrowed for `'static`, so the address stays valid.
        unsafe { library.get::<*mut ()>(name.as_bytes()) }.map(|found| *found).map_err(|_| name)
    };
    let addresses: Vec<*mut ()> = SLOTS.iter().map(find).collect::<Result<_, _>>()?;
    for ((_, slot), address) in SLOTS.iter().zip(addresses) {
        slot.store(address, Ordering::Release);
    }
    Ok(())
}

forwarded! {
    LLVMAddAttributeAtIndex LLVMAddCase LLVMAddFunction LLVMAddIncoming
    LLVMAppendBasicBlockInContext LLVMBuildAlloca LLVMBuildBinOp LLVMBuildBitCast LLVMBuildBr
    LLVMBuildCall2 LLVMGetFirstParam LLVMGetNextParam LLVMGetInlineAsm LLVMAddCallSiteAttribute
    LLVMBuildCast LLVMBuildCondBr LLVMBuildExtractElement LLVMBuildFCmp LLVMBuildFNeg LLVMBuildGEP2
    LLVMBuildICmp LLVMBuildInsertElement LLVMBuildLoad2 LLVMBuildNSWAdd LLVMBuildPhi LLVMBuildRet
    LLVMBuildRetVoid LLVMBuildSelect LLVMBuildShuffleVector LLVMBuildStore LLVMBuildSwitch
    LLVMConstInt LLVMConstReal LLVMConstVector LLVMContextCreate LLVMContextDispose
    LLVMCopyStringRepOfTargetData LLVMCountParams LLVMCreateBuilderInContext LLVMCreateEnumAttribute
    LLVMCreateMessage LLVMCreatePassBuilderOptions LLVMCreateStringAttribute
    LLVMCreateTargetDataLayout LLVMCreateTargetMachine LLVMDisposeBuilder LLVMDisposeExecutionEngine
    LLVMDisposeMemoryBuffer LLVMDisposeMessage LLVMDisposeModule LLVMDisposePassBuilderOptions
    LLVMDisposeTargetData LLVMDisposeTargetMachine LLVMDoubleTypeInContext LLVMFloatTypeInContext
    LLVMFunctionType LLVMGetBasicBlockParent LLVMGetBufferSize LLVMGetBufferStart
    LLVMGetDataLayoutStr LLVMGetEnumAttributeKindForName LLVMGetErrorMessage LLVMGetFirstUse
    LLVMGetInsertBlock LLVMGetInstructionOpcode LLVMGetIntTypeWidth LLVMGetIntrinsicDeclaration
    LLVMGetNamedFunction LLVMGetNextBasicBlock LLVMGetParams LLVMGetPoison LLVMGetReturnType
    LLVMGetTargetFromTriple LLVMGetTargetMachineTriple LLVMGetTypeKind LLVMGetValueKind
    LLVMGetValueName2 LLVMGlobalGetValueType LLVMInitializeX86AsmParser LLVMInitializeX86AsmPrinter
    LLVMInitializeX86Disassembler LLVMInitializeX86Target LLVMInitializeX86TargetInfo
    LLVMInitializeX86TargetMC LLVMInsertBasicBlockInContext LLVMInt16TypeInContext
    LLVMInt1TypeInContext LLVMInt32TypeInContext LLVMInt64TypeInContext LLVMInt8TypeInContext
    LLVMIntrinsicIsOverloaded LLVMIsABasicBlock LLVMIsAConstantArray LLVMIsAConstantDataArray
    LLVMIsAFunction LLVMIsAInstruction LLVMIsAMDNode LLVMIsAMDString LLVMIsConstant LLVMIsNull
    LLVMIsPoison LLVMIsUndef LLVMLookupIntrinsicID LLVMModuleCreateWithNameInContext
    LLVMPointerTypeInContext LLVMPositionBuilderAtEnd LLVMPrintModuleToString LLVMPrintTypeToString
    LLVMPrintValueToString LLVMRunPasses LLVMSetAlignment LLVMSetDataLayout LLVMSetLinkage
    LLVMSetTarget LLVMSetValueName2 LLVMSetVisibility LLVMTargetMachineEmitToMemoryBuffer LLVMTypeOf
    LLVMVectorType LLVMVerifyModule LLVMVoidTypeInContext
    LLVMInitializeAArch64AsmParser LLVMInitializeAArch64AsmPrinter LLVMInitializeAArch64Disassembler
    LLVMInitializeAArch64Target LLVMInitializeAArch64TargetInfo LLVMInitializeAArch64TargetMC
    // For GPUs.
    LLVMAddGlobalInAddressSpace LLVMAddGlobal LLVMArrayType LLVMBFloatTypeInContext LLVMBuildAtomicCmpXchg
    LLVMBuildAtomicRMW LLVMBuildExtractValue LLVMCountStructElementTypes LLVMGetArrayLength
    LLVMGetNamedGlobal LLVMHalfTypeInContext LLVMInitializeNVPTXAsmPrinter LLVMInitializeNVPTXTarget
    LLVMInitializeNVPTXTargetInfo LLVMInitializeNVPTXTargetMC LLVMSetFunctionCallConv
    LLVMStructTypeInContext
}
