//! The graph language, inside a job that is otherwise sound.

#![no_main]

const REST: &str = "
data.d.x = { file = 't.csv', columns = ['a', 'b'], fill = 0 }
data.d.y = { file = 't.csv', columns = 'name' }

[[phase]]
data = 'd'
batch = 2
minimize = 'loss'
optimizer = { kind = 'sgd' }
";

libfuzzer_sys::fuzz_target!(|graph: &str| {
    croton_fuzz::compile(&format!("graph = '''\n{graph}\n'''{REST}"));
});
