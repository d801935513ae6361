//! Finds a build of this program that can run in any Linux sandbox.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::sandbox::archive::file_header;
use crate::sandbox::{Error, architecture};
use crate::util::digest::Digest;

/// The variable that names a static Linux build of this version, for hosts whose own binary cannot run in a sandbox.
const BINARY_VARIABLE: &str = "EVALWRIGHT_LINUX_BINARY";

/// This program's binary, followed by the shared libraries that it needs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OwnProgram(pub Vec<PathBuf>);

impl OwnProgram {
    /// `processor` is Docker's name for one, such as `amd64`.
    pub fn find(processor: &str) -> Result<Self, Error> {
        if let Some(path) = std::env::var_os(BINARY_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) {
            let missing = || Error::permanent(format!("`{BINARY_VARIABLE}` names no file: `{}`", path.display()));
            return if path.is_file() { Ok(Self(vec![path])) } else { Err(missing()) };
        }
        if let Some(path) = bundled_program(processor) {
            return Ok(Self(vec![path]));
        }
        match own_files() {
            Some(files) if processor == architecture(std::env::consts::ARCH) => Ok(Self(files)),
            _ => Err(Error::permanent(format!(
                "the gateway and network allowlists run a copy of evalwright beside the agent; set `{BINARY_VARIABLE}` to its static build for linux/{processor}, for a task that needs one"
            ))),
        }
    }

    /// Returns a digest that changes whenever one of the files does.
    pub fn stamp(&self) -> Digest {
        let stamp =
            |file: &PathBuf| file.metadata().ok().map(|found| (file_name(file), found.len(), found.modified().ok()));
        Digest::of_json(&self.0.iter().map(stamp).collect::<Vec<_>>())
    }

    /// Adds the files to an archive, all in its top folder.
    pub fn append_to(&self, tar: &mut tar::Builder<impl Write>) -> io::Result<()> {
        for file in &self.0 {
            let mut header = file_header(true, file.metadata()?.len());
            tar.append_data(&mut header, file_name(file), std::fs::File::open(file)?)?;
        }
        Ok(())
    }

    /// Returns the words that start the program where its files are in `folder`, which ends in `/`.
    pub fn command(&self, folder: &str) -> Vec<String> {
        let mut words = Vec::new();
        // A dynamically linked binary is started through its own loader, because the image may have another C library.
        if let Some(loader) = self.0.iter().map(|file| file_name(file)).find(|name| name.starts_with("ld-")) {
            words.extend([format!("{folder}{loader}"), "--library-path".into(), folder.into()]);
        }
        words.push(format!("{folder}{}", file_name(&self.0[0])));
        words
    }
}

/// Returns the Linux build that a release puts beside this program, if it is there.
fn bundled_program(processor: &str) -> Option<PathBuf> {
    // Installers such as pipx put only a link to this program on the path.
    let own = std::env::current_exe().ok()?.canonicalize().ok()?;
    Some(own.with_file_name(format!("evalwright-linux-{processor}"))).filter(|path| path.is_file())
}

#[cfg(not(target_os = "linux"))]
fn own_files() -> Option<Vec<PathBuf>> {
    None
}

#[cfg(target_os = "linux")]
fn own_files() -> Option<Vec<PathBuf>> {
    unsafe extern "C" fn collect_library(
        object: *mut libc::dl_phdr_info,
        _: usize,
        files: *mut libc::c_void,
    ) -> libc::c_int {
        // SAFETY: the loader passes a valid object, whose name is a NUL-terminated string.
        let name = unsafe { std::ffi::CStr::from_ptr((*object).dlpi_name) };
        // SAFETY: `files` is the list that `own_files` passes to `dl_iterate_phdr`.
        let files = unsafe { &mut *files.cast::<Vec<PathBuf>>() };
        if let Ok(name) = name.to_str()
            && name.starts_with('/')
            && name.contains(".so")
        {
            files.push(PathBuf::from(name));
        }
        0
    }
    let mut files = vec![PathBuf::from("/proc/self/exe")];
    // SAFETY: the list outlives the call, and only `collect_library` uses it meanwhile.
    unsafe { libc::dl_iterate_phdr(Some(collect_library), (&raw mut files).cast()) };
    // The libraries that a name look-up has loaded are not needed, and would change the image's name.
    files.retain(|file| !file.to_string_lossy().contains("libnss"));
    Some(files)
}

fn file_name(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
