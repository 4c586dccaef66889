//! An artifact, taken apart and put together again with checksums that fit.

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

const HEADER: usize = 24;
const ALIGNMENT: usize = 64;

#[derive(Clone)]
pub struct Forgery {
    pub magic_and_version: Vec<u8>,
    pub manifest: Value,
    sections: Vec<u8>,
}

impl Forgery {
    pub fn open(file: &[u8]) -> Forgery {
        let end = HEADER + u32::from_le_bytes(file[12..16].try_into().unwrap()) as usize;
        Forgery {
            magic_and_version: file[..12].to_vec(),
            manifest: serde_json::from_slice(&file[HEADER..end]).unwrap(),
            sections: file[end.next_multiple_of(ALIGNMENT)..].to_vec(),
        }
    }

    pub fn read(&self, section: &Value) -> Vec<u8> {
        let [offset, length] = ["offset", "length"].map(|key| section[key].as_u64().unwrap() as usize);
        self.sections[offset..][..length].to_vec()
    }

    /// Adds a section, and returns its entry for the manifest.
    pub fn append(&mut self, bytes: &[u8]) -> Value {
        let offset = self.sections.len().next_multiple_of(ALIGNMENT);
        self.sections.resize(offset, 0);
        self.sections.extend_from_slice(bytes);
        serde_json::json!({"offset": offset, "length": bytes.len(), "checksum": format!("{:016x}", xxh3_64(bytes))})
    }

    /// Changes each program, but for those of backward halves.
    pub fn change_programs(&mut self, change: impl Fn(&mut Vec<u8>)) {
        let mut functions = self.manifest["functions"].take();
        for function in functions.as_array_mut().unwrap() {
            for variant in function["variants"].as_array_mut().unwrap() {
                for program in variant["programs"].as_array_mut().unwrap() {
                    let mut bytes = self.read(&program["section"]);
                    change(&mut bytes);
                    program["section"] = self.append(&bytes);
                }
            }
        }
        self.manifest["functions"] = functions;
    }

    pub fn bytes(&self) -> Vec<u8> {
        let manifest = self.manifest.to_string().into_bytes();
        let (length, checksum) = ((manifest.len() as u32).to_le_bytes(), xxh3_64(&manifest).to_le_bytes());
        let mut file = [&self.magic_and_version[..], &length, &checksum, &manifest].concat();
        file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        [file, self.sections.clone()].concat()
    }
}
