//! Links the objects of a program into executable memory.
//!
//! This is the only loader, whichever back end wrote the objects and whether or not they came
//! from a file. It lays out their code and constants in one mapping, relocates them while that is
//! writable, and then makes it executable instead.

use anyshape_program::{KernelFn, kernel_symbol};
use memmap2::{Mmap, MmapMut};
use object::read::elf::{ElfFile64, ElfSection64};
use object::{
    Architecture, LittleEndian, Object, ObjectKind, ObjectSection, ObjectSymbol, Relocation,
    RelocationFlags, RelocationTarget, SectionIndex, SectionKind, elf,
};
use rustc_hash::FxHashMap;

use crate::tile;

type File<'d> = ElfFile64<'d, LittleEndian>;
type Section<'d, 'f> = ElfSection64<'d, 'f, LittleEndian>;

/// A mapping starts on a page, so no section can ask for more.
const PAGE: u64 = 4096;

/// Sections start on a cache line, so a loop's speed does not depend on what is linked before it.
const CACHE_LINE: u64 = 64;

/// `jmp [rip + 2]` and padding. The address of a routine follows, and is its GOT entry as well.
const JUMP: [u8; 8] = [0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc];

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
    /// Links x86-64 ELF objects that together define `kernel_0` up to `kernels`. Runs none of them.
    pub fn load(objects: &[Vec<u8>], kernels: usize) -> Result<Self, LoadError> {
        let files: Vec<_> = objects.iter().map(|bytes| parse(bytes)).collect::<Result<_, _>>()?;
        let mut image = Image::default();
        let layouts: Vec<_> = files.iter().map(|file| image.add(file)).collect::<Result<_, _>>()?;
        for (file, layout) in files.iter().zip(&layouts) {
            for section in file.sections() {
                if let Some(&start) = layout.get(&section.index()) {
                    image.relocate(file, layout, &section, start)?;
                }
            }
        }
        let entry = |name: String| match image.globals.get(name.as_str()) {
            Some(&start) => Ok(start),
            None => Err(LoadError::Undefined(name)),
        };
        let entries = (0..kernels).map(kernel_symbol).map(entry).collect::<Result<_, _>>()?;

        let mut memory = MmapMut::map_anon(image.bytes.len().max(1))?;
        memory[..image.bytes.len()].copy_from_slice(&image.bytes);
        Ok(Self { memory: memory.make_exec()?, entries })
    }

    /// Kernel number `index`, which must not be called once `self` is dropped.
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
    if file.architecture() != Architecture::X86_64 || file.kind() != ObjectKind::Relocatable {
        return Err(invalid("it is not a relocatable x86-64 object"));
    }
    Ok(file)
}

/// Where the loaded sections of one object start in the image.
type Layout = FxHashMap<SectionIndex, usize>;

/// The bytes to map. Every reference within them is relative, so they can be mapped anywhere.
#[derive(Default)]
struct Image<'d> {
    bytes: Vec<u8>,
    globals: FxHashMap<&'d str, usize>,
    /// The [`JUMP`] to each routine of the runtime, which may lie beyond a 32-bit displacement.
    imports: FxHashMap<&'d str, usize>,
}

impl<'d> Image<'d> {
    fn append(&mut self, bytes: &[u8], align: u64) -> usize {
        let start = self.bytes.len().next_multiple_of(align as usize);
        self.bytes.resize(start, 0xcc);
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
            let target = self.target(file, layout, &relocation)?;
            if offset.checked_add(4).is_none_or(|end| end > section.size()) {
                return Err(invalid("a relocation lies outside its section"));
            }
            let place = start + offset as usize;
            let distance = (target as i64 - place as i64).saturating_add(relocation.addend());
            let distance = i32::try_from(distance).map_err(|_| invalid("a target is too far"))?;
            self.bytes[place..place + 4].copy_from_slice(&distance.to_le_bytes());
        }
        Ok(())
    }

    /// What a relocation's 32-bit displacement must reach.
    fn target(
        &mut self,
        file: &File<'d>,
        layout: &Layout,
        relocation: &Relocation,
    ) -> Result<usize, LoadError> {
        let (RelocationTarget::Symbol(index), RelocationFlags::Elf { r_type }) =
            (relocation.target(), relocation.flags())
        else {
            return Err(invalid("a relocation has no symbol"));
        };
        let symbol = file.symbol_by_index(index).map_err(invalid)?;
        let name = symbol.name().map_err(invalid)?;
        match r_type {
            elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 if !symbol.is_undefined() => {
                locate(file, layout, &symbol)
            }
            elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => match self.globals.get(name) {
                Some(&start) => Ok(start),
                None => self.import(name),
            },
            elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => {
                Ok(self.import(name)? + JUMP.len())
            }
            _ => Err(invalid(format!("relocations of type {r_type} are not supported"))),
        }
    }

    fn import(&mut self, name: &'d str) -> Result<usize, LoadError> {
        if let Some(&start) = self.imports.get(name) {
            return Ok(start);
        }
        let routine = tile::routine(name).ok_or_else(|| LoadError::Undefined(name.to_owned()))?;
        let start = self.append(&[JUMP, (routine as usize as u64).to_le_bytes()].concat(), 16);
        self.imports.insert(name, start);
        Ok(start)
    }
}

/// Where a symbol that `file` defines is in the image.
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
