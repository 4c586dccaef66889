//! Names what is in an image, with a ResNet.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};
use serde::Deserialize;
use tracekiln::prelude::*;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::efficientnet::EfficientNet;
use tracekiln_models::options::Compute;
use tracekiln_models::resnet::ResNet;
use tracekiln_models::source;

/// `timm`'s files do not name ImageNet's classes. This model's configuration does, in the same order.
const IMAGENET: &str = "microsoft/resnet-50";

/// Compiles an image classifier, and prints the likeliest classes of each image.
#[derive(Parser)]
struct Arguments {
    /// A ResNet or a tf_efficientnet of timm on the Hugging Face hub, or a folder with its config.json and weights
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// A file with the name of one class on each line [default: the model's own names, or ImageNet's]
    #[arg(long)]
    labels: Option<PathBuf>,
    /// How many classes to print
    #[arg(long, default_value_t = 5)]
    top: usize,
    #[command(flatten)]
    compute: Compute,
    /// PNG or JPEG files
    #[arg(required = true)]
    images: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Config {
    architecture: String,
    num_classes: usize,
    label_names: Option<Vec<String>>,
    pretrained_cfg: Preprocessing,
}

#[derive(Deserialize)]
struct Preprocessing {
    input_size: [u32; 3],
    /// The share of the shorter side that is kept.
    crop_pct: f64,
    interpolation: String,
    mean: [f32; 3],
    std: [f32; 3],
}

/// From normalized images to the score of each class.
type Classifier = Box<dyn Fn(&Tensor) -> Tensor + Send + Sync>;

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Compute { device, dtype } = arguments.compute;
    device.check()?;
    let checkpoint = Checkpoint::read(&source::fetch_files(&arguments.model, &Checkpoint::FILES)?)?.computing_in(dtype);
    let config: Config = checkpoint.config()?;
    let logits = classifier(&checkpoint, &config.architecture)?;
    let (labels, preprocessing) = (labels(&arguments, &config)?, &config.pretrained_cfg);
    let (size, share) = (preprocessing.input_size, preprocessing.crop_pct);
    ensure!(
        size[0] == 3 && size[1..].iter().all(|side| (1..=4096).contains(side)),
        "the input size {size:?} is not an RGB image of up to 4096 by 4096"
    );
    ensure!((0.25..=1.0).contains(&share), "the crop of {share} is outside 0.25 to 1");
    let [mean, deviation] = [preprocessing.mean, preprocessing.std].map(|values| Tensor::from_vec(values.into(), [3]));
    let classify = compile(|pixels: &Tensor| {
        let images = ((pixels / 255.0 - &mean) / &deviation).movedim(-1, 0).unsqueeze(0);
        logits(&images).select(0, 0).cast(DType::F32).softmax(0).topk(arguments.top.min(labels.len()), 0, true)
    });

    for path in &arguments.images {
        let image = read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let started = Instant::now();
        let (probabilities, classes) = classify.call(&centre(&image, preprocessing).to(device))?.to(Device::Cpu);
        eprintln!("{} took {:.0?}", path.display(), started.elapsed());
        let heading = if arguments.images.len() > 1 { format!("{}:\n", path.display()) } else { String::new() };
        let lines = probabilities.as_slice::<f32>()?.iter().zip(classes.as_slice::<i64>()?);
        let text: String =
            lines.map(|(share, &class)| format!("{:5.1}%  {}\n", share * 100.0, labels[class as usize])).collect();
        match write!(std::io::stdout(), "{heading}{text}") {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
    }
    Ok(())
}

/// The image, turned the way that its camera noted.
fn read(path: &Path) -> Result<RgbImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// The middle of the image at the model's size, as `u8[height, width, 3]`.
fn centre(image: &RgbImage, preprocessing: &Preprocessing) -> Tensor {
    let [_, height, width] = preprocessing.input_size;
    let filter = if preprocessing.interpolation == "bilinear" { FilterType::Triangle } else { FilterType::CatmullRom };
    // The ends of a long image are cut off first, so that no shape makes the resized one large.
    let longest = image.width().min(image.height()).saturating_mul(4);
    let image = middle(image, image.width().min(longest), image.height().min(longest));
    let (short, wanted) =
        (image.width().min(image.height()), (f64::from(height.max(width)) / preprocessing.crop_pct).floor());
    let scaled = |side: u32| (wanted * f64::from(side) / f64::from(short)) as u32;
    let resized = imageops::resize(&image, scaled(image.width()), scaled(image.height()), filter);
    Tensor::from_vec(middle(&resized, width, height).into_raw(), [height, width, 3])
}

fn middle(image: &RgbImage, width: u32, height: u32) -> RgbImage {
    let margin = |whole: u32, part: u32| (f64::from(whole.saturating_sub(part)) / 2.0).round_ties_even() as u32;
    imageops::crop_imm(image, margin(image.width(), width), margin(image.height(), height), width, height).to_image()
}

fn labels(arguments: &Arguments, config: &Config) -> Result<Vec<String>> {
    let numbers = || (0..config.num_classes).map(|class| format!("class {class}")).collect();
    let labels: Vec<String> = match (&arguments.labels, &config.label_names) {
        (Some(path), _) => {
            let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            text.trim_start_matches('\u{feff}').trim_end().lines().map(String::from).collect()
        }
        (None, Some(names)) => names.clone(),
        (None, None) if config.num_classes == 1000 => imagenet_labels().unwrap_or_else(|error| {
            eprintln!("the classes have no names, since {error:#}");
            numbers()
        }),
        (None, None) => numbers(),
    };
    ensure!(labels.len() == config.num_classes, "there are {} labels for {} classes", labels.len(), config.num_classes);
    Ok(labels)
}

fn classifier(checkpoint: &Checkpoint, architecture: &str) -> Result<Classifier> {
    Ok(if architecture.contains("efficientnet") {
        let model = EfficientNet::new(checkpoint)?;
        Box::new(move |images| model.logits(images))
    } else {
        let model = ResNet::new(checkpoint)?;
        Box::new(move |images| model.logits(images))
    })
}

fn imagenet_labels() -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Named {
        id2label: BTreeMap<usize, String>,
    }
    let file = Checkpoint::FILES[0];
    let named: Named = serde_json::from_slice(&std::fs::read(source::fetch_files(IMAGENET, &[file])?.join(file))?)?;
    Ok(named.id2label.into_values().collect())
}
