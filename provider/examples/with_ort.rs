//! Runs a model through the `ort` crate, with anyshape as its execution provider.
//!
//! Usage: `with_ort libonnxruntime.so libanyshape_provider.so MODEL`. The model has one input, of
//! `f32[rows, 3]`.

use ort::session::Session;
use ort::value::Tensor;

const PROVIDER: &str = "AnyshapeExecutionProvider";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, runtime, provider, model] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: with_ort libonnxruntime.so libanyshape_provider.so MODEL".into());
    };
    let environment = ort::init_from(runtime)?.with_telemetry(false).build()?;
    environment.register_ep_library("anyshape", provider)?;

    let devices = environment.devices().filter(|it| it.ep().is_ok_and(|name| name == PROVIDER));
    let options = [(format!("{PROVIDER}.report"), "-".to_owned())];
    let mut builder = Session::builder(&environment)?.with_devices(devices, Some(&options))?;
    let mut session = builder.commit_from_file(model)?;

    let x = Tensor::from_array(([2, 3], vec![1f32, 2.0, 3.0, 4.0, 5.0, 6.0]))?;
    let outputs = session.run(ort::inputs![x])?;
    outputs[0].try_extract_tensor::<f32>()?.1.iter().for_each(|value| println!("{value}"));
    Ok(())
}
