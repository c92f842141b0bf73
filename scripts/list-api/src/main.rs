//! Prints the public items of the rustdoc JSON file that is its argument, one on each line.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).ok_or("give the path of a rustdoc JSON file")?;
    let builder = public_api::Builder::from_rustdoc_json(path);
    print!("{}", builder.omit_blanket_impls(true).omit_auto_trait_impls(true).build()?);
    Ok(())
}
