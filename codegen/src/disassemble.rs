//! Shows machine code as assembly.

use std::collections::BTreeMap;

use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};
use object::{File, Object, ObjectSection, ObjectSymbol, RelocationTarget, Symbol, SymbolKind};

use crate::Error;

/// Every function of `objects` in Intel syntax, with offsets from the function's start.
/// An instruction that the loader completes is followed by the symbol that it refers to.
pub fn disassemble(objects: &[Vec<u8>]) -> Result<String, Error> {
    let unreadable = |error: object::Error| Error::InvalidObject(error.to_string());
    let mut functions = Vec::new();
    for bytes in objects {
        let file = File::parse(&**bytes).map_err(unreadable)?;
        let mut symbols: Vec<_> = file.symbols().filter(|s| s.kind() == SymbolKind::Text).collect();
        symbols.sort_by_key(ObjectSymbol::address);
        for symbol in &symbols {
            functions.extend(function(&file, symbol).map_err(unreadable)?);
        }
    }
    Ok(functions.join("\n"))
}

/// `None` for a function that another object defines.
fn function(file: &File<'_>, symbol: &Symbol<'_, '_>) -> object::Result<Option<String>> {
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

    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_space_after_operand_separator(true);
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_rip_relative_addresses(true);

    let mut text = format!("{}:\n", symbol.name()?);
    for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
        text += &format!("{:6x}  ", instruction.ip());
        formatter.format(&instruction, &mut text);
        for (_, name) in targets.range(instruction.ip()..instruction.next_ip()) {
            text += &format!("  ; {name}");
        }
        text.push('\n');
    }
    Ok(Some(text))
}
