//! Stands in for LLVM's C functions at link time.
//!
//! inkwell calls them as if the library were linked. Each is defined here as a jump through a slot
//! that [`bind`] fills, so a program starts without LLVM. If new code needs another function, the
//! linker names it; add it to the list.

use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::Library;

macro_rules! forwarded {
    ($($name:ident)*) => {
        $(
            #[expect(non_snake_case)]
            mod $name {
                pub(super) static SLOT: super::AtomicPtr<()> =
                    super::AtomicPtr::new(std::ptr::null_mut());

                // SAFETY: a jump leaves registers and stack as they are, so it fits any signature.
                // Only libLLVM has this name, and that is not linked.
                #[unsafe(naked)]
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $name() {
                    std::arch::naked_asm!("jmp qword ptr [rip + {}]", sym SLOT)
                }
            }
        )*

        static SLOTS: &[(&str, &AtomicPtr<()>)] = &[$((stringify!($name), &$name::SLOT)),*];
    };
}

/// Points every function at `library`, or gives the name of one that it lacks.
pub(super) fn bind(library: &'static Library) -> Result<(), &'static str> {
    for &(name, slot) in SLOTS {
        // SAFETY: only the address is taken, and the library stays open for good.
        let address = unsafe { library.get::<*mut ()>(name.as_bytes()) }.map_err(|_| name)?;
        slot.store(*address, Ordering::Release);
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
    // For GPUs.
    LLVMAddGlobalInAddressSpace LLVMAddGlobal LLVMArrayType LLVMBFloatTypeInContext LLVMBuildAtomicCmpXchg
    LLVMBuildAtomicRMW LLVMBuildExtractValue LLVMCountStructElementTypes LLVMGetArrayLength
    LLVMGetNamedGlobal LLVMHalfTypeInContext LLVMInitializeNVPTXAsmPrinter LLVMInitializeNVPTXTarget
    LLVMInitializeNVPTXTargetInfo LLVMInitializeNVPTXTargetMC LLVMSetFunctionCallConv
    LLVMStructTypeInContext
}
