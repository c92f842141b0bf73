//! Defines the C functions of LLVM that inkwell refers to and anyshape never calls.
//!
//! Windows's linkers demand every symbol that an object names, even from code that they then drop. If a new
//! inkwell names more, the linker lists them. One that anyshape starts to call moves to `symbols.rs`.

macro_rules! unused {
    ($($name:ident)*) => {
        // SAFETY: each name is a label on a jump to a function that never returns. `no_mangle` makes the
        // linker load this object before it meets inkwell's.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn anyshape_unused_llvm_functions() {
            std::arch::naked_asm!(
                $(concat!(".globl ", stringify!($name), "\n", stringify!($name), ":"),)*
                "jmp {}",
                sym super::symbols::unbound,
            )
        }
    };
}

unused! {
    LLVMABIAlignmentOfType LLVMABISizeOfType LLVMAddGlobalMapping LLVMAddModule LLVMAddModuleFlag
    LLVMAddNamedMetadataOperand LLVMAlignOf LLVMAppendExistingBasicBlock LLVMBasicBlockAsValue
    LLVMBinaryCopyMemoryBuffer LLVMBinaryGetType LLVMBlockAddress LLVMBuildAddrSpaceCast
    LLVMBuildAggregateRet LLVMBuildCallWithOperandBundles LLVMBuildFence LLVMBuildFree
    LLVMBuildGlobalString LLVMBuildInvoke2 LLVMBuildMemCpy LLVMBuildMemMove LLVMBuildMemSet
    LLVMBuildUnreachable LLVMByteOrder LLVMCallFrameAlignmentOfType LLVMCanValueUseFastMathFlags
    LLVMClearInsertionPosition LLVMCloneModule LLVMConstAdd LLVMConstAddrSpaceCast LLVMConstAllOnes
    LLVMConstArray2 LLVMConstBitCast LLVMConstExtractElement LLVMConstIntGetSExtValue
    LLVMConstIntGetZExtValue LLVMConstIntOfArbitraryPrecision LLVMConstIntOfStringAndSize
    LLVMConstIntToPtr LLVMConstNSWAdd LLVMConstNSWNeg LLVMConstNSWSub LLVMConstNUWAdd
    LLVMConstNUWSub LLVMConstNamedStruct LLVMConstNeg LLVMConstNot LLVMConstNull
    LLVMConstPointerCast LLVMConstPointerNull LLVMConstPtrToInt LLVMConstRealGetDouble
    LLVMConstRealOfStringAndSize LLVMConstShuffleVector LLVMConstStringInContext2
    LLVMConstStructInContext LLVMConstSub LLVMConstTrunc LLVMConstTruncOrBitCast LLVMConstXor
    LLVMContextSetDiagnosticHandler LLVMCountBasicBlocks LLVMCountIncoming LLVMCountParamTypes
    LLVMCreateBinary LLVMCreateDIBuilder LLVMCreateDIBuilderDisallowUnresolved
    LLVMCreateExecutionEngineForModule LLVMCreateGenericValueOfFloat LLVMCreateGenericValueOfInt
    LLVMCreateInterpreterForModule LLVMCreateJITCompilerForModule
    LLVMCreateMemoryBufferWithContentsOfFile LLVMCreateMemoryBufferWithMemoryRange
    LLVMCreateMemoryBufferWithMemoryRangeCopy LLVMCreateMemoryBufferWithSTDIN
    LLVMCreateOperandBundle LLVMCreateTargetData LLVMCreateTargetMachineOptions
    LLVMCreateTargetMachineWithOptions LLVMCreateTypeAttribute LLVMDIBuilderCreateArrayType
    LLVMDIBuilderCreateAutoVariable LLVMDIBuilderCreateBasicType LLVMDIBuilderCreateCompileUnit
    LLVMDIBuilderCreateConstantValueExpression LLVMDIBuilderCreateEnumerationType
    LLVMDIBuilderCreateEnumerator LLVMDIBuilderCreateExpression LLVMDIBuilderCreateFile
    LLVMDIBuilderCreateFunction LLVMDIBuilderCreateGlobalVariableExpression
    LLVMDIBuilderCreateLexicalBlock LLVMDIBuilderCreateMemberType LLVMDIBuilderCreateNameSpace
    LLVMDIBuilderCreateParameterVariable LLVMDIBuilderCreatePointerType
    LLVMDIBuilderCreateReferenceType LLVMDIBuilderCreateStructType LLVMDIBuilderCreateSubroutineType
    LLVMDIBuilderCreateTypedef LLVMDIBuilderCreateUnionType LLVMDIBuilderFinalize
    LLVMDIBuilderGetOrCreateSubrange LLVMDIBuilderInsertDbgValueRecordBefore
    LLVMDIBuilderInsertDeclareRecordAtEnd LLVMDIBuilderInsertDeclareRecordBefore
    LLVMDILocationGetColumn LLVMDILocationGetLine LLVMDILocationGetScope LLVMDITypeGetAlignInBits
    LLVMDITypeGetOffsetInBits LLVMDITypeGetSizeInBits LLVMDebugMetadataVersion LLVMDeleteBasicBlock
    LLVMDeleteFunction LLVMDeleteGlobal LLVMDisposeBinary LLVMDisposeDIBuilder
    LLVMDisposeGenericValue LLVMDisposeOperandBundle LLVMDisposeRelocationIterator
    LLVMDisposeSectionIterator LLVMDisposeSymbolIterator LLVMDisposeTargetMachineOptions
    LLVMDumpModule LLVMDumpValue LLVMElementAtOffset LLVMEnablePrettyStackTrace
    LLVMFP128TypeInContext LLVMFinalizeFunctionPassManager LLVMFindFunction
    LLVMFreeMachineCodeForFunction LLVMGenericValueIntWidth LLVMGenericValueToFloat
    LLVMGenericValueToInt LLVMGetAlignment LLVMGetAllocatedType LLVMGetAsString
    LLVMGetAtomicRMWBinOp LLVMGetAttributeCountAtIndex LLVMGetAttributesAtIndex
    LLVMGetBasicBlockName LLVMGetBasicBlockTerminator LLVMGetBasicBlocks
    LLVMGetCallSiteAttributeCount LLVMGetCallSiteAttributes LLVMGetCallSiteEnumAttribute
    LLVMGetCallSiteStringAttribute LLVMGetCalledFunctionType LLVMGetCalledValue LLVMGetComdat
    LLVMGetComdatSelectionKind LLVMGetCurrentDebugLocation2 LLVMGetDLLStorageClass
    LLVMGetDefaultTargetTriple LLVMGetDiagInfoDescription LLVMGetDiagInfoSeverity
    LLVMGetElementAsConstant LLVMGetElementType LLVMGetEnumAttributeAtIndex LLVMGetEnumAttributeKind
    LLVMGetEnumAttributeValue LLVMGetExact LLVMGetExecutionEngineTargetData LLVMGetFCmpPredicate
    LLVMGetFastMathFlags LLVMGetFirstBasicBlock LLVMGetFirstFunction LLVMGetFirstGlobal
    LLVMGetFirstInstruction LLVMGetFirstTarget LLVMGetFunctionAddress LLVMGetFunctionCallConv
    LLVMGetGC LLVMGetGEPSourceElementType LLVMGetHostCPUFeatures LLVMGetHostCPUName
    LLVMGetICmpPredicate LLVMGetICmpSameSign LLVMGetIncomingBlock LLVMGetIncomingValue
    LLVMGetIndices LLVMGetInitializer LLVMGetInstructionCallConv LLVMGetInstructionParent
    LLVMGetIntrinsicID LLVMGetIsDisjoint LLVMGetLastBasicBlock LLVMGetLastEnumAttributeKind
    LLVMGetLastFunction LLVMGetLastGlobal LLVMGetLastInstruction LLVMGetLastParam LLVMGetLinkage
    LLVMGetMDKindIDInContext LLVMGetMDNodeNumOperands LLVMGetMDNodeOperands LLVMGetMDString
    LLVMGetMetadata LLVMGetModuleContext LLVMGetModuleDebugMetadataVersion LLVMGetModuleFlag
    LLVMGetModuleIdentifier LLVMGetNNeg LLVMGetNSW LLVMGetNUW LLVMGetNamedMetadataNumOperands
    LLVMGetNamedMetadataOperands LLVMGetNextFunction LLVMGetNextGlobal LLVMGetNextInstruction
    LLVMGetNextTarget LLVMGetNextUse LLVMGetNumArgOperands LLVMGetNumIndices
    LLVMGetNumOperandBundleArgs LLVMGetNumOperandBundles LLVMGetNumOperands LLVMGetOperand
    LLVMGetOperandBundleArgAtIndex LLVMGetOperandBundleAtIndex LLVMGetOperandBundleTag
    LLVMGetOperandUse LLVMGetOrInsertComdat LLVMGetOrdering LLVMGetParam LLVMGetParamTypes
    LLVMGetPersonalityFn LLVMGetPointerAddressSpace LLVMGetPreviousBasicBlock
    LLVMGetPreviousFunction LLVMGetPreviousGlobal LLVMGetPreviousInstruction LLVMGetRelocationOffset
    LLVMGetRelocationSymbol LLVMGetRelocationType LLVMGetRelocationTypeName
    LLVMGetRelocationValueString LLVMGetRelocations LLVMGetSection LLVMGetSectionAddress
    LLVMGetSectionContainsSymbol LLVMGetSectionContents LLVMGetSectionName LLVMGetSectionSize
    LLVMGetSourceFileName LLVMGetStringAttributeAtIndex LLVMGetStringAttributeKind
    LLVMGetStringAttributeValue LLVMGetStructElementTypes LLVMGetStructName LLVMGetSubprogram
    LLVMGetSymbolAddress LLVMGetSymbolName LLVMGetSymbolSize LLVMGetTailCallKind LLVMGetTarget
    LLVMGetTargetDescription LLVMGetTargetFromName LLVMGetTargetMachineCPU
    LLVMGetTargetMachineFeatureString LLVMGetTargetMachineTarget LLVMGetTargetName
    LLVMGetThreadLocalMode LLVMGetTypeAttributeValue LLVMGetTypeByName2 LLVMGetTypeContext
    LLVMGetUndef LLVMGetUnnamedAddress LLVMGetUsedValue LLVMGetUser LLVMGetVectorSize LLVMGetVersion
    LLVMGetVisibility LLVMGetVolatile LLVMGlobalSetMetadata LLVMHasMetadata LLVMHasPersonalityFn
    LLVMInitializeFunctionPassManager LLVMInsertIntoBuilder LLVMInsertIntoBuilderWithName
    LLVMInstallFatalErrorHandler LLVMInstructionClone LLVMInstructionEraseFromParent
    LLVMInstructionGetDebugLoc LLVMInstructionRemoveFromParent LLVMInstructionSetDebugLoc
    LLVMIntPtrTypeForASInContext LLVMIntPtrTypeInContext LLVMIntTypeInContext
    LLVMIsAConstantDataVector LLVMIsAConstantInt LLVMIsAConstantVector LLVMIsATerminatorInst
    LLVMIsConditional LLVMIsConstantString LLVMIsDeclaration LLVMIsEnumAttribute
    LLVMIsExternallyInitialized LLVMIsFunctionVarArg LLVMIsGlobalConstant LLVMIsInBounds
    LLVMIsMultithreaded LLVMIsOpaqueStruct LLVMIsPackedStruct LLVMIsRelocationIteratorAtEnd
    LLVMIsStringAttribute LLVMIsTailCall LLVMIsThreadLocal LLVMIsTypeAttribute LLVMLinkInInterpreter
    LLVMLinkInMCJIT LLVMLinkModules2 LLVMLoadLibraryPermanently LLVMMDNodeInContext2
    LLVMMDStringInContext2 LLVMMetadataAsValue LLVMMetadataReplaceAllUsesWith
    LLVMMetadataTypeInContext LLVMMoveBasicBlockAfter LLVMMoveBasicBlockBefore
    LLVMMoveToContainingSection LLVMMoveToNextRelocation LLVMMoveToNextSection LLVMMoveToNextSymbol
    LLVMNormalizeTargetTriple LLVMObjectFileCopySectionIterator LLVMObjectFileCopySymbolIterator
    LLVMObjectFileIsSectionIteratorAtEnd LLVMObjectFileIsSymbolIteratorAtEnd LLVMOffsetOfElement
    LLVMPPCFP128TypeInContext LLVMParseIRInContext2 LLVMPassBuilderOptionsSetCallGraphProfile
    LLVMPassBuilderOptionsSetDebugLogging LLVMPassBuilderOptionsSetForgetAllSCEVInLoopUnroll
    LLVMPassBuilderOptionsSetLicmMssaNoAccForPromotionCap LLVMPassBuilderOptionsSetLicmMssaOptCap
    LLVMPassBuilderOptionsSetLoopInterleaving LLVMPassBuilderOptionsSetLoopUnrolling
    LLVMPassBuilderOptionsSetLoopVectorization LLVMPassBuilderOptionsSetMergeFunctions
    LLVMPassBuilderOptionsSetSLPVectorization LLVMPassBuilderOptionsSetVerifyEach LLVMPointerSize
    LLVMPointerSizeForAS LLVMPointerType LLVMPointerTypeIsOpaque LLVMPositionBuilder
    LLVMPositionBuilderBefore LLVMPreferredAlignmentOfGlobal LLVMPreferredAlignmentOfType
    LLVMRemoveBasicBlockFromParent LLVMRemoveCallSiteEnumAttribute LLVMRemoveCallSiteStringAttribute
    LLVMRemoveEnumAttributeAtIndex LLVMRemoveModule LLVMRemoveStringAttributeAtIndex
    LLVMReplaceAllUsesWith LLVMResetFatalErrorHandler LLVMRunFunction LLVMRunFunctionAsMain
    LLVMRunFunctionPassManager LLVMRunPassManager LLVMRunPassesOnFunction LLVMRunStaticConstructors
    LLVMRunStaticDestructors LLVMScalableVectorType LLVMSearchForAddressOfSymbol LLVMSetComdat
    LLVMSetComdatSelectionKind LLVMSetCurrentDebugLocation2 LLVMSetDLLStorageClass LLVMSetExact
    LLVMSetExternallyInitialized LLVMSetFastMathFlags LLVMSetGC LLVMSetGlobalConstant
    LLVMSetICmpSameSign LLVMSetInitializer LLVMSetInstrParamAlignment LLVMSetInstructionCallConv
    LLVMSetIsDisjoint LLVMSetIsInBounds LLVMSetMetadata LLVMSetModuleIdentifier
    LLVMSetModuleInlineAsm2 LLVMSetNNeg LLVMSetNSW LLVMSetNUW LLVMSetOrdering LLVMSetParamAlignment
    LLVMSetPersonalityFn LLVMSetSection LLVMSetSourceFileName LLVMSetSubprogram LLVMSetTailCall
    LLVMSetTailCallKind LLVMSetTargetMachineAsmVerbosity LLVMSetThreadLocal LLVMSetThreadLocalMode
    LLVMSetUnnamedAddress LLVMSetVolatile LLVMShutdown LLVMSizeOf LLVMSizeOfTypeInBits
    LLVMStoreSizeOfType LLVMStripModuleDebugInfo LLVMStructCreateNamed LLVMStructGetTypeAtIndex
    LLVMStructSetBody LLVMTargetHasAsmBackend LLVMTargetHasJIT LLVMTargetHasTargetMachine
    LLVMTargetMachineEmitToFile LLVMTargetMachineOptionsSetABI LLVMTargetMachineOptionsSetCPU
    LLVMTargetMachineOptionsSetCodeGenOptLevel LLVMTargetMachineOptionsSetCodeModel
    LLVMTargetMachineOptionsSetFeatures LLVMTargetMachineOptionsSetRelocMode LLVMTypeIsSized
    LLVMValueAsBasicBlock LLVMValueAsMetadata LLVMValueIsBasicBlock LLVMVerifyFunction
    LLVMViewFunctionCFG LLVMViewFunctionCFGOnly LLVMWriteBitcodeToMemoryBuffer
    LLVMX86FP80TypeInContext LLVM_InitializeAllAsmParsers LLVM_InitializeAllAsmPrinters
    LLVM_InitializeAllDisassemblers LLVM_InitializeAllTargetInfos LLVM_InitializeAllTargetMCs
    LLVM_InitializeAllTargets LLVM_InitializeNativeAsmParser LLVM_InitializeNativeAsmPrinter
    LLVM_InitializeNativeDisassembler LLVM_InitializeNativeTarget
}
