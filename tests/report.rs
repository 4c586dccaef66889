//! The HTML report. The tests that open it need `chromium` on the path, or a browser named by `CHROMIUM`.

mod common;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use common::*;
use tracekiln::prelude::*;

const MARKUP: &str = "</title></pre><img src=x onerror='document.title=1'><script>document.title=2</script>";

/// A function with markup in the name of a size, a key, a global and a custom op, and in a recompile's reason.
fn save_with_markup(path: &Path) -> Result<()> {
    let op = Builtin::register(MARKUP, |types| Ok(types.to_vec()), |operands| Ok(operands.to_vec()));
    let (op, global) = (op.or_else(|_| Builtin::named(MARKUP))?, Global::new(MARKUP, Tensor::scalar(2f32)));
    let f = compile(|map: &std::collections::BTreeMap<String, Tensor>, _: &str| {
        op.call::<Tensor>(&[map[MARKUP].exp() * global.get()]).map(|y| y.softmax(-1))
    });
    let map = [(MARKUP.to_string(), random(&[3, 8], 0))].into();
    f.call((&map, "plain"))?;
    let (outcome, profile) = tracekiln::debug::profile(|| f.call((&map, MARKUP)));
    outcome?;
    f.explain().with_profile(profile).save_report(path)?;
    let fake = [(MARKUP.to_string(), Tensor::fake((Dim::dynamic(MARKUP, 1..9), 8), DType::F32))].into();
    f.aot_compile((&fake, MARKUP))?.explain().save_report(path.with_extension("aot.html"))
}

/// The document after its script has run.
fn opened(page: &Path, fragment: &str) -> String {
    let mut browser = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    browser.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]);
    browser.args(["--disable-component-update", "--disable-sync", "--dump-dom"]);
    // SAFETY: it takes nothing, and cannot fail.
    #[cfg(unix)]
    browser.args((unsafe { libc::geteuid() } == 0).then_some("--no-sandbox"));
    browser.arg(format!("--user-data-dir={}", page.with_extension("browser").display()));
    let output = browser.arg(format!("file://{}#{fragment}", page.display())).output().expect("the browser starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_link_leads_somewhere_on_the_page() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    save_with_markup(&folder.path().join("page.html"))?;
    let page = std::fs::read_to_string(folder.path().join("page.html")).unwrap();
    let after =
        |mark: &str| page.split(mark).skip(1).filter_map(|rest| rest.split(['>', ' ']).next()).collect::<BTreeSet<_>>();
    let (links, anchors) = (after("href=#"), after(" id="));
    assert!(links.len() > 20 && links.is_subset(&anchors), "{:?}", links.difference(&anchors));
    assert_eq!(page.matches("href=").count(), page.matches("href=#").count());
    for part in ["<h2>Recompiles", "<h2>Profile", "<h3>Guards", "class=fused", "map(|y| y.softmax(-1))", "Cranelift IR"]
    {
        assert!(page.contains(part), "{part}");
    }
    assert!(!page.contains("<img"));
    Ok(())
}

#[test]
#[ignore = "needs Chromium"]
fn markup_in_names_stays_text() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    save_with_markup(&folder.path().join("page.html"))?;
    for name in ["page.html", "page.aot.html"] {
        let document = opened(&folder.path().join(name), "find=onerror");
        assert!(document.contains("<title>a compiled function</title>") && document.contains("&lt;img src=x onerror="));
        assert_eq!((document.matches("<img").count(), document.matches("<script").count()), (0, 1));
        assert!(document.contains("<output id=\"count\">1 of "), "the search finds the names as text");
    }
    Ok(())
}

#[test]
#[ignore = "needs Chromium"]
fn a_graph_of_5000_nodes_opens_and_can_be_searched() -> Result<()> {
    let (folder, weight) = (tempfile::tempdir().unwrap(), random(&[16, 16], 1));
    let f = compile(|x: &Tensor| {
        (0..420).fold(x.clone(), |x, _| (x.linear(&weight, None).tanh() + x).softmax(-1).t() * 0.5)
    });
    let (function, page) = (f.aot_compile(&random(&[16, 16], 0))?, folder.path().join("page.html"));
    assert!(function.graph().nodes().len() >= 5000);
    function.explain().save_report(&page)?;
    assert!(page.metadata().unwrap().len() < 500 * function.graph().nodes().len() as u64);
    let document = opened(&page, "find=tanh(");
    let count = document.split("<output id=\"count\">").nth(1).and_then(|rest| rest.split('<').next());
    assert_eq!(count, Some("1 of 420"));
    let rows = document.matches("class=\"node").count();
    assert!(rows >= 5000, "{rows} rows");
    Ok(())
}
