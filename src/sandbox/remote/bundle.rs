//! Packs a folder of programs into one file, because a remote sandbox cannot mount a folder of the host.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tar::{Builder, EntryType};
use walkdir::WalkDir;

use super::provider::Bundle;
use crate::sandbox::Error;
use crate::sandbox::archive::file_header;
use crate::sandbox::tunnel::program::OwnProgram;
use crate::util::digest::HashingReader;
use crate::util::downloads::Downloads;

pub const FILE: &str = "bundle.tar.gz";
/// The last entry of each bundle, which shows that all the others have been unpacked.
pub const END_MARKER: &str = ".evalwright-unpacked";
const MEASURES_FILE: &str = "measures.json";

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Content {
    /// A folder that never changes, and is named by what it holds.
    Folder(PathBuf),
    OwnProgram(OwnProgram),
}

#[derive(Serialize, Deserialize)]
struct Measures {
    sha256: String,
    size: u64,
    unpacked_size: u64,
}

/// Returns the bundle, which is packed once and kept in the downloads folder.
pub async fn packed(content: &Content) -> Result<Bundle, Error> {
    let content = content.clone();
    let packed = tokio::task::spawn_blocking(move || find_or_pack(&content)).await;
    let packed = packed.map_err(|error| error.to_string()).flatten();
    packed.map_err(|error| Error::permanent(format!("cannot pack a program for the sandbox: {error}")))
}

fn find_or_pack(content: &Content) -> Result<Bundle, String> {
    let identity = match content {
        Content::Folder(folder) => json!([FILE, folder.file_name().map(|name| name.to_string_lossy())]),
        Content::OwnProgram(program) => json!([FILE, program.stamp()]),
    };
    let fill = |folder: &Path| pack(content, folder).map_err(|error| error.to_string());
    let folder = Downloads::open("packed")?.entry(&identity, fill)?;
    let text = std::fs::read_to_string(folder.join(MEASURES_FILE)).map_err(|error| error.to_string())?;
    let Measures { sha256, size, unpacked_size } = serde_json::from_str(&text).map_err(|error| error.to_string())?;
    Ok(Bundle { sha256, local: folder.join(FILE), size, unpacked_size })
}

fn pack(content: &Content, into: &Path) -> io::Result<()> {
    let path = into.join(FILE);
    let mut tar = Builder::new(GzEncoder::new(BufWriter::new(File::create(&path)?), Compression::fast()));
    let unpacked_size = match content {
        Content::Folder(folder) => append_folder(&mut tar, folder)?,
        Content::OwnProgram(program) => {
            program.append_to(&mut tar)?;
            program.0.iter().map(|file| Ok(file.metadata()?.len())).sum::<io::Result<u64>>()?
        }
    };
    tar.append_data(&mut file_header(false, 0), END_MARKER, io::empty())?;
    tar.into_inner()?.finish()?.flush()?;

    let mut file = HashingReader::new(File::open(&path)?);
    let size = io::copy(&mut file, &mut io::sink())?;
    let measures = Measures { sha256: file.finish().to_string(), size, unpacked_size };
    std::fs::write(into.join(MEASURES_FILE), json!(measures).to_string())
}

/// Returns the disk space that the files take. Their order and times are fixed, so that every machine packs the same
/// bytes and a service stores them once.
fn append_folder(tar: &mut Builder<impl Write>, folder: &Path) -> io::Result<u64> {
    const BLOCK: u64 = 4096;
    let mut total = 0;
    for entry in WalkDir::new(folder).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let path = entry.path().strip_prefix(folder).unwrap_or(entry.path());
        let metadata = entry.metadata()?;
        total += metadata.len().next_multiple_of(BLOCK);
        let mut header = file_header(true, 0);
        if metadata.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            tar.append_link(&mut header, path, std::fs::read_link(entry.path())?)?;
        } else if metadata.is_dir() {
            header.set_entry_type(EntryType::Directory);
            tar.append_data(&mut header, path, io::empty())?;
        } else {
            header.set_size(metadata.len());
            header.set_mode(metadata.mode() & 0o777);
            // Python uses a source file's time to check that its bytecode is current.
            if path.extension().is_some_and(|extension| extension == "py") {
                header.set_mtime(metadata.mtime() as u64);
            }
            tar.append_data(&mut header, path, File::open(entry.path())?)?;
        }
    }
    Ok(total)
}
