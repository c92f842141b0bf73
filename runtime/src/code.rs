//! The loader: links a program's ELF objects into executable memory.
//!
//! It serves both back ends, for the JIT and for artifacts. It lays out the objects' code and
//! constants, applies their relocations, copies the result into one mapping, and makes that
//! executable and no longer writable.

use anyshape_program::{CANCELLED, POLL_SYMBOL};
use anyshape_program::{KernelFn, kernel_symbol};
use memmap2::{Mmap, MmapMut};
use object::read::elf::{ElfFile64, ElfSection64};
use object::{
    LittleEndian, Object, ObjectKind, ObjectSection, ObjectSymbol, RelocationFlags,
    RelocationTarget, SectionIndex, SectionKind, SymbolIndex,
};
use rustc_hash::FxHashMap;

use crate::arch::{self, Reference};

type File<'d> = ElfFile64<'d, LittleEndian>;
type Section<'d, 'f> = ElfSection64<'d, 'f, LittleEndian>;

/// The largest section alignment. A mapping is aligned only to a page, and no system has smaller ones.
const PAGE: u64 = 4096;

/// Sections start on a cache line, so a loop's speed does not depend on what is linked before it.
const CACHE_LINE: u64 = 64;

/// Why machine code could not be loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// An object is damaged, or uses something that our back ends never emit.
    #[error("the compiled code is not valid: {0}")]
    Invalid(String),
    /// No object defines a symbol, and the runtime has no such routine for this CPU.
    #[error("the compiled code needs `{0}`, which is missing or needs a newer CPU")]
    Undefined(String),
    /// The system refused executable memory.
    #[error("cannot map memory for the compiled code: {0}")]
    Map(#[from] std::io::Error),
}

fn invalid(why: impl ToString) -> LoadError {
    LoadError::Invalid(why.to_string())
}

/// The kernels of one program, ready to call. Dropping it unmaps them.
#[derive(Debug)]
pub struct Code {
    memory: Mmap,
    /// Where each kernel starts in `memory`.
    entries: Vec<usize>,
}

impl Code {
    /// Links ELF objects that together define the first `kernels` of `kernel_0`, `kernel_1` and so
    /// on. It runs none of their code.
    pub fn load(objects: &[Vec<u8>], kernels: usize) -> Result<Self, LoadError> {
        let files: Vec<_> = objects.iter().map(|bytes| parse(bytes)).collect::<Result<_, _>>()?;
        let mut linker = Linker::default();
        let layouts: Vec<_> =
            files.iter().map(|file| linker.add(file)).collect::<Result<_, _>>()?;
        for (file, layout) in files.iter().zip(&layouts) {
            for section in file.sections() {
                if let Some(&start) = layout.get(&section.index()) {
                    linker.relocate(file, layout, &section, start)?;
                }
            }
        }
        let entry = |name: String| match linker.globals.get(name.as_str()) {
            Some(&start) => Ok(start),
            None => Err(LoadError::Undefined(name)),
        };
        let entries = (0..kernels).map(kernel_symbol).map(entry).collect::<Result<_, _>>()?;

        let mut memory = MmapMut::map_anon(linker.bytes.len().max(1))?;
        memory[..linker.bytes.len()].copy_from_slice(&linker.bytes);
        let memory = memory.make_exec()?;
        arch::flush_instruction_cache(&memory);
        Ok(Self { memory, entries })
    }

    /// The entry point of kernel number `index`. It must not be called once `self` is dropped.
    ///
    /// # Panics
    ///
    /// If `index` is not below the count given to [`Code::load`].
    pub fn kernel(&self, index: usize) -> KernelFn {
        let start = self.memory[self.entries[index]..].as_ptr();
        // SAFETY: the pointer is not null, which is all that a function pointer needs until it is
        // called, and calling a `KernelFn` is itself unsafe.
        unsafe { std::mem::transmute::<*const u8, KernelFn>(start) }
    }
}

fn parse(bytes: &[u8]) -> Result<File<'_>, LoadError> {
    let file = File::parse(bytes).map_err(invalid)?;
    if file.architecture() != arch::ELF_MACHINE || file.kind() != ObjectKind::Relocatable {
        return Err(invalid(format!("it is not a relocatable {} object", arch::NAME)));
    }
    Ok(file)
}

/// Where the loaded sections of one object start in the image.
type Layout = FxHashMap<SectionIndex, usize>;

/// The image under construction. Every reference within it is relative, so it can be mapped
/// at any page.
#[derive(Default)]
struct Linker<'d> {
    bytes: Vec<u8>,
    globals: FxHashMap<&'d str, usize>,
    /// For each imported routine, the offsets of its stub and of its GOT entry.
    imports: FxHashMap<&'d str, (usize, usize)>,
}

impl<'d> Linker<'d> {
    fn append(&mut self, bytes: &[u8], align: u64) -> usize {
        let start = self.bytes.len().next_multiple_of(align as usize);
        self.bytes.resize(start, arch::PADDING);
        self.bytes.extend_from_slice(bytes);
        start
    }

    fn add(&mut self, file: &File<'d>) -> Result<Layout, LoadError> {
        let mut layout = Layout::default();
        for section in file.sections() {
            // A reference to any other section, such as writable data, is refused later.
            if matches!(section.kind(), SectionKind::Text | SectionKind::ReadOnlyData) {
                let align = section.align().max(CACHE_LINE);
                if !align.is_power_of_two() || align > PAGE {
                    return Err(invalid(format!("a section is aligned to {align} bytes")));
                }
                layout
                    .insert(section.index(), self.append(section.data().map_err(invalid)?, align));
            }
        }
        for symbol in file.symbols().filter(|symbol| symbol.is_global() && !symbol.is_undefined()) {
            let name = symbol.name().map_err(invalid)?;
            if self.globals.insert(name, locate(file, &layout, &symbol)?).is_some() {
                return Err(invalid(format!("`{name}` is defined twice")));
            }
        }
        Ok(layout)
    }

    fn relocate(
        &mut self,
        file: &File<'d>,
        layout: &Layout,
        section: &Section<'d, '_>,
        start: usize,
    ) -> Result<(), LoadError> {
        for (offset, relocation) in section.relocations() {
            let (RelocationTarget::Symbol(symbol), RelocationFlags::Elf { r_type }) =
                (relocation.target(), relocation.flags())
            else {
                return Err(invalid("a relocation has no symbol"));
            };
            let target = self.resolve(file, layout, symbol, r_type)?;
            let end = start + section.size() as usize;
            let site = start.saturating_add(offset as usize).min(end);
            let field = self.bytes[site..end].first_chunk_mut();
            let field = field.ok_or_else(|| invalid("a relocation lies outside its section"))?;
            let target = (target as i64).saturating_add(relocation.addend());
            let patched = arch::patch(r_type, u32::from_le_bytes(*field), site as i64, target);
            *field = patched.ok_or_else(|| invalid("a target is out of reach"))?.to_le_bytes();
        }
        Ok(())
    }

    /// The offset in the image that a relocation of type `r_type` against a symbol refers to.
    fn resolve(
        &mut self,
        file: &File<'d>,
        layout: &Layout,
        index: SymbolIndex,
        r_type: u32,
    ) -> Result<usize, LoadError> {
        let symbol = file.symbol_by_index(index).map_err(invalid)?;
        let name = symbol.name().map_err(invalid)?;
        match arch::classify(r_type) {
            Some(Reference::Direct) if !symbol.is_undefined() => locate(file, layout, &symbol),
            Some(Reference::Direct) => match self.globals.get(name) {
                Some(&start) => Ok(start),
                None => self.import(name).map(|(stub, _)| stub),
            },
            Some(Reference::GotEntry) => self.import(name).map(|(_, got_entry)| got_entry),
            None => Err(invalid(format!("relocations of type {r_type} are not supported"))),
        }
    }

    /// The offsets of the stub and the GOT entry of a runtime routine. The first use adds them.
    fn import(&mut self, name: &'d str) -> Result<(usize, usize), LoadError> {
        if let Some(&offsets) = self.imports.get(name) {
            return Ok(offsets);
        }
        let undefined = || LoadError::Undefined(name.to_owned());
        let own = (name == POLL_SYMBOL).then_some(poll as *const () as usize);
        let stub = arch::stub(own.or_else(|| arch::routine_address(name)).ok_or_else(undefined)?);
        let start = self.append(&stub.bytes, 16);
        Ok(*self.imports.entry(name).or_insert((start, start + stub.got_offset)))
    }
}

macro_rules! poll {
    ($convention:literal) => {
        /// The routine of [`POLL_SYMBOL`], in the convention of a kernel.
        extern $convention fn poll() -> u32 {
            if crate::pool::should_stop() { CANCELLED } else { 0 }
        }
    };
}

cfg_select! {
    target_arch = "x86_64" => { poll!("sysv64"); }
    _ => { poll!("C"); }
}

/// The offset in the image of a symbol that `file` defines.
fn locate<'d>(
    file: &File<'d>,
    layout: &Layout,
    symbol: &impl ObjectSymbol<'d>,
) -> Result<usize, LoadError> {
    let found = symbol.section_index().and_then(|index| {
        let (start, section) = (layout.get(&index)?, file.section_by_index(index).ok()?);
        (symbol.address() < section.size()).then(|| start + symbol.address() as usize)
    });
    found.ok_or_else(|| invalid("a symbol is neither code nor a constant"))
}
