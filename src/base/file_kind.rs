//! Tells what a file is, when it is not what a reader expected.

/// How many of a file's first bytes [`known_kind`] needs.
pub(crate) const TELLING_BYTES: usize = 16;

/// What a file that starts with `front` is, and what to do about it. Ask only after the reader has refused the file: a
/// safetensors file starts with a length, which may look like any of these.
pub(crate) fn known_kind(front: &[u8]) -> Option<&'static str> {
    Some(match front {
        [] => "empty",
        _ if front.starts_with(b"version https://") => "a Git LFS pointer; fetch the file itself with `git lfs pull`",
        [b'P', b'K', 3, 4, ..] => {
            "a zip file, as a pickled .pt or .bin and an .npz are; convert PyTorch's with safetensors.torch.save_file, \
             and unzip NumPy's"
        }
        [0x80, 2..=5, ..] => "a Python pickle, as an old .pt or .bin is; convert it with safetensors.torch.save_file",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file, which nn::Weights::load reads",
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file, as Keras saves",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy .npy file",
        [0x1f, 0x8b, ..] => "compressed with gzip; unpack it",
        _ if front.trim_ascii_start().starts_with(b"<") => "a web page or XML, as a failed download leaves",
        _ => return None,
    })
}

/// A clause for an error: the file's [`known_kind`], or else its first bytes.
pub(crate) fn describe_start(front: &[u8]) -> String {
    match known_kind(front) {
        Some(kind) => format!("it is {kind}"),
        None => format!("it starts with \"{}\"", front[..front.len().min(TELLING_BYTES)].escape_ascii()),
    }
}
