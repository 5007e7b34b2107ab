# nbs/_quarto.yml is a link to this file. Paths are relative to nbs/.
project:
  type: website
  output-dir: _docs

website:
  title: jaxutils
  page-navigation: true
  search:
    location: navbar
    type: overlay
    show-item-context: root
  navbar:
    background: primary
    collapse: false
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - text: Overview
        href: index.ipynb
      - section: Tutorials
        contents:
          - tutorials/first_run.ipynb
          - tutorials/experiment.ipynb
          - tutorials/own_loop.ipynb
          - tutorials/three_libraries.ipynb
          - tutorials/replace_utils.ipynb
          - tutorials/old_pickle.ipynb
          - tutorials/there_and_back.ipynb
          - tutorials/private_training.ipynb
          - tutorials/correlated_noise.ipynb
          - tutorials/published_result.ipynb
          - tutorials/auditing.ipynb
          - tutorials/federated.ipynb
          - tutorials/language_model.ipynb
          - tutorials/private_lora.ipynb
          - tutorials/cluster.ipynb
      - section: Reference
        contents: "/0*.ipynb"
      - section: Benchmarks
        contents:
          - benchmarks/index.ipynb
          - benchmarks/fit.ipynb
          - benchmarks/many_leaves.ipynb
          - benchmarks/model_average.ipynb
          - benchmarks/losses.ipynb
          - benchmarks/checkpoints.ipynb
          - benchmarks/weights.ipynb
          - benchmarks/clipping.ipynb
          - benchmarks/clipping_cases.ipynb
          - benchmarks/clipping_compile.ipynb
          - benchmarks/waits.ipynb
          - benchmarks/opacus.ipynb
          - benchmarks/lora.ipynb
          - benchmarks/noise.ipynb
          - benchmarks/bands.ipynb
          - benchmarks/federated.ipynb
      - section: Internals
        contents:
          - section: Core
            contents: "internals/core/*.ipynb"
          - section: Files
            contents: "internals/files/*.ipynb"
          - section: Storage
            contents: "internals/storage/*.ipynb"
          - section: Readers
            contents: "internals/readers/*.ipynb"
          - section: Clipping
            contents: "internals/clipping/*.ipynb"
          - section: Privacy
            contents: "internals/privacy/*.ipynb"
          - section: Losses
            contents: "internals/losses/*.ipynb"
          - section: Run
            contents: "internals/run/*.ipynb"

format:
  html:
    theme: [default, site.scss]
    highlight-style: code.theme
    include-after-body:
      - text: <script src="/search.js"></script>
    html-math-method: mathml
    toc: true
    toc-depth: 3
    grid:
      sidebar-width: 230px
      body-width: 1000px
      margin-width: 190px
      gutter-width: 1rem
