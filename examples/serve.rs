//! Streams answers from SmolLM2-135M to any number of clients at once, with continuous batching.
//!
//! `cargo run --release --example serve -- 127.0.0.1:8000 [MODEL.onnx]`, and then
//! `echo "Why is the sky blue?" | nc 127.0.0.1 8000`.
//!
//! Without a model's path, the first run downloads it: 540 MB.

mod common;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyshape::{Batcher, Model, Options};
use common::{Result, download, language};
use tokenizers::Tokenizer;

/// The most bytes of a question.
const LONGEST: u64 = 8000;

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let listener = TcpListener::bind(args.next().ok_or("give an address to listen at")?)?;
    let path = args.next().map_or_else(
        || download(language::REPOSITORY, "onnx/model.onnx"),
        |path| Ok(path.into()),
    )?;
    let tokenizer = Tokenizer::from_file(download(language::REPOSITORY, "tokenizer.json")?)?;
    let model = Options::new().bind("present.*", "past_key_values.*").load(path)?;
    let batcher = model.new_batcher()?.chunk_tokens(128);
    println!("listening at {}", listener.local_addr()?);
    std::thread::scope(|scope| {
        for client in listener.incoming().flatten() {
            scope.spawn(|| {
                answer(client, &model, &batcher, &tokenizer)
                    .inspect_err(|error| eprintln!("{error}"))
                    .ok()
            });
        }
    });
    Ok(())
}

/// Each client has a thread and a state of its own. The batcher joins their steps.
fn answer(
    mut client: TcpStream,
    model: &Model,
    batcher: &Batcher,
    tokenizer: &Tokenizer,
) -> Result<()> {
    let (mut question, mut state) = (String::new(), model.new_state()?);
    BufReader::new((&client).take(LONGEST)).read_line(&mut question)?;
    let step = |inputs| model.run_batched_with_state(inputs, &mut state, batcher);
    language::answer(model, tokenizer, question.trim(), step, &mut client)?;
    Ok(writeln!(client)?)
}
