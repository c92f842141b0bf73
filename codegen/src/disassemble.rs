//! Disassembles compiled objects, for `anyshape dump --stage asm`.

use std::collections::BTreeMap;

use object::{File, Object, ObjectSection, ObjectSymbol, RelocationTarget, Symbol, SymbolKind};

use crate::Error;
use crate::arch::{self, Isa};

/// Every function of `objects` (for x86-64 in Intel syntax), with offsets from the function's start.
/// An instruction that the loader completes is followed by the symbol that it refers to.
pub fn disassemble(objects: &[Vec<u8>]) -> Result<String, Error> {
    let unreadable = |error: object::Error| Error::InvalidObject(error.to_string());
    let mut functions = Vec::new();
    for bytes in objects {
        let file = File::parse(&**bytes).map_err(unreadable)?;
        let unknown = || Error::InvalidObject(format!("it is for {:?}", file.architecture()));
        let isa = arch::of_object(file.architecture()).ok_or_else(unknown)?;
        let mut symbols: Vec<_> = file.symbols().filter(|s| s.kind() == SymbolKind::Text).collect();
        symbols.sort_by_key(ObjectSymbol::address);
        for symbol in &symbols {
            functions.extend(function(isa, &file, symbol).map_err(unreadable)?);
        }
    }
    Ok(functions.join("\n"))
}

/// Disassembles one function. `None` if another object defines it.
fn function(
    isa: &dyn Isa,
    file: &File<'_>,
    symbol: &Symbol<'_, '_>,
) -> object::Result<Option<String>> {
    let Some(index) = symbol.section_index() else { return Ok(None) };
    let section = file.section_by_index(index)?;
    let code = section.data_range(symbol.address(), symbol.size())?.unwrap_or_default();
    let mut targets = BTreeMap::new();
    for (offset, relocation) in section.relocations() {
        if let RelocationTarget::Symbol(target) = relocation.target() {
            let name = Some(file.symbol_by_index(target)?.name()?).filter(|name| !name.is_empty());
            targets.insert(offset.wrapping_sub(symbol.address()), name.unwrap_or("constants"));
        }
    }

    let mut text = format!("{}:\n", symbol.name()?);
    for (bytes, instruction) in isa.disassemble(code) {
        text += &format!("{:6x}  {instruction}", bytes.start);
        for (_, name) in targets.range(bytes) {
            text += &format!("  ; {name}");
        }
        text.push('\n');
    }
    Ok(Some(text))
}
