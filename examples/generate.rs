//! Streams an answer from SmolLM2-135M.
//!
//! `cargo run --release --example generate -- "Why is the sky blue?" [MODEL.onnx]`
//!
//! Without a model's path, the first run downloads it: 540 MB. Any export will do whose cache is
//! called `past_key_values.*` and `present.*`.

mod common;

use std::time::Instant;

use anyshape::Options;
use common::language::{REPOSITORY, answer};
use common::{Result, download};
use tokenizers::Tokenizer;

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let question = args.next().ok_or("give a question to answer")?;
    let path = args
        .next()
        .map_or_else(|| download(REPOSITORY, "onnx/model.onnx"), |path| Ok(path.into()))?;
    let tokenizer = Tokenizer::from_file(download(REPOSITORY, "tokenizer.json")?)?;
    let model = Options::new().bind("present.*", "past_key_values.*").load(path)?;

    let (mut state, start) = (model.new_state()?, Instant::now());
    let step = |inputs| model.run_with_state(inputs, &mut state);
    let count = answer(&model, &tokenizer, &question, step, &mut std::io::stdout())?;
    println!("\n\n{count} tokens in {:.1?}", start.elapsed());
    Ok(())
}
