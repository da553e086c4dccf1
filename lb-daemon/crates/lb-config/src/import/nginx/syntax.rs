//! nginx's words, blocks and includes.

use crate::import::Input;
use crate::import::input::{Includes, Origin};
use crate::import::report::{Place, Report};
use crate::import::tree::{Statement, TreeBuilder};

/// nginx's own buffer is as large.
const MAX_WORD_BYTES: usize = 4096;
const MAX_WORDS: usize = 100_000;

struct Parser<'a> {
    /// Relative includes start from its folder, whichever file has them.
    main: &'a Input,
    tree: TreeBuilder,
}

/// The file and all that it includes as one block, or `None` once its first fault is reported.
pub fn read(main: &Input, includes: &mut Includes<'_>, report: &mut Report) -> Option<Statement> {
    let mut parser = Parser { main, tree: TreeBuilder::new(&main.place) };
    includes.within(main, &main.place, report, |includes, report| {
        parser.file(main, includes, report)
    })?;
    parser.tree.finish(report)
}

impl Parser<'_> {
    fn file(
        &mut self,
        input: &Input,
        includes: &mut Includes<'_>,
        report: &mut Report,
    ) -> Option<()> {
        let (mut words, mut word, mut quoting) = (Vec::new(), None::<String>, None);
        let mut start = input.place.clone();
        for (place, line) in input.lines() {
            let mut chars = line.chars().chain(['\n']);
            while let Some(c) = chars.next() {
                if words.is_empty() && word.is_none() && start.line != place.line {
                    start = place.clone();
                }
                match (c, quoting, &mut word) {
                    ('\\', _, word) => {
                        // Before anything else it stays, as a regular expression needs it to.
                        let next = chars.next();
                        let stays = !matches!(next, Some('"' | '\'' | '\\'));
                        word.get_or_insert_default()
                            .extend(stays.then_some(c).into_iter().chain(next));
                    }
                    (_, Some(mark), _) if c == mark => quoting = None,
                    ('#', None, None) => break,
                    ('"' | '\'', None, None) => (quoting, word) = (Some(c), Some(String::new())),
                    // As in `${name}`.
                    ('{', None, Some(word)) if word.ends_with('$') => word.push(c),
                    ('}', None, None) if words.is_empty() => self.tree.close(&place, report)?,
                    ('}', None, None) => return unfinished(&start, report),
                    (';' | '{', None, _) => {
                        words.extend(word.take());
                        self.statement(std::mem::take(&mut words), c, &start, includes, report)?;
                    }
                    (_, None, _) if c.is_whitespace() => words.extend(word.take()),
                    (_, _, word) => word.get_or_insert_default().push(c),
                }
                if words.len() > MAX_WORDS
                    || word.as_ref().is_some_and(|it| it.len() > MAX_WORD_BYTES)
                {
                    return unfinished(&start, report);
                }
            }
        }
        if words.is_empty() && word.is_none() { Some(()) } else { unfinished(&start, report) }
    }

    fn statement(
        &mut self,
        words: Vec<String>,
        end: char,
        place: &Place,
        includes: &mut Includes<'_>,
        report: &mut Report,
    ) -> Option<()> {
        match &words[..] {
            [] => {
                report.error(place, format!("this {end} follows no directive"), "remove it");
                None
            }
            [keyword, pattern] if keyword == "include" && end == ';' => {
                self.include(pattern, place, includes, report)
            }
            _ => {
                self.tree.add(place, words, report)?;
                if end == '{' { self.tree.open(place, report) } else { Some(()) }
            }
        }
    }

    fn include(
        &mut self,
        pattern: &str,
        place: &Place,
        includes: &mut Includes<'_>,
        report: &mut Report,
    ) -> Option<()> {
        let is_http = self.tree.is_inside("http");
        if pattern.ends_with("mime.types") {
            return Some(());
        }
        let is_stream = self.tree.is_inside("stream");
        let found = includes.find(pattern, self.main, is_stream, place, report)?;
        // These mostly load modules, but `stream` is often put there too.
        let has_modules = pattern.contains("/modules") || pattern.starts_with("modules");
        if found.is_empty() && has_modules && !is_stream {
            return Some(());
        }
        // nginx accepts a wildcard that matches nothing. A dump or an empty folder shows that it did.
        let folder = self.main.folder().join(pattern);
        let is_empty = pattern.contains(['*', '?', '['])
            && (self.main.origin == Origin::NginxDump || includes.has_folder(folder.parent()?));
        if found.is_empty() && !is_empty {
            let text = format!("`include {pattern}` matches no file");
            if is_http {
                report.ports_left += 1;
                report.leave_out(place, format!("{text}, so its HTTP ports are not known"));
            } else {
                report.error(
                    place,
                    text,
                    "give what `nginx -T` prints, or run this on the balancer",
                );
                return None;
            }
        }
        found.iter().try_for_each(|input| {
            includes
                .within(input, place, report, |includes, report| self.file(input, includes, report))
        })
    }
}

fn unfinished(start: &Place, report: &mut Report) -> Option<()> {
    let help = "add the missing ; or close its quote, and check that the file is whole";
    report.error(start, "this directive never ends", help);
    None
}
