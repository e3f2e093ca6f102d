site_name: rlcore
site_description: Reinforcement-learning experiments as one loop
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.top, toc.follow]
nav:
  - index.md
  - Start:
      - install.md
      - quickstart.md
      - Tutorial: tutorial.md
      - Concepts and glossary: concepts.md
  - Guides:
      - The loop and stop conditions: loop.md
      - Hooks and logging: hooks.md
      - Envs and masks: envs.md
      - Wrappers: wrappers.md
      - Evaluation: evaluation.md
      - Vectorised envs and GPUs: lanes.md
      - Saving and resuming: resuming.md
      - The command line: cli.md
      - Sweeps and tuning: sweeps.md
      - Deploying: deploying.md
  - Topics:
      - Memory, goals, pixels and sets: tasks.md
      - Several players: players.md
      - Games: games.md
      - Offline RL: offline.md
      - Offline reference: offline-reference.md
      - Pipelines: pipelines.md
      - Extending an algorithm: own-algorithm.md
      - Cookbook: cookbook.md
  - Reference:
      - Algorithms: agents.md
      - API: api.md
      - Stored formats: formats.md
      - Limits: limits.md
      - Troubleshooting: troubleshooting.md
      - Coming from other libraries: names.md
  - Project:
      - Scores: scores.md
      - Speed: speed.md
      - Architecture: architecture.md
      - Security: security.md
      - Changelog: changelog.md
markdown_extensions:
  - pymdownx.snippets:
      check_paths: true
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  links:
    anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # `make docs` installs the package here, with hooks/ and the others inside it.
          paths: [.build/tree]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
