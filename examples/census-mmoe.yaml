# MMoE on the UCI Census-Income (KDD) files as they are: is the income over $50,000, and has the person never married?
#   rayrec train examples/census-mmoe.yaml data.train=census-income/train.csv.gz data.test=census-income/test.csv.gz
# As is usual for this benchmark, all 40 other columns are features. Some of them, such as the role in the
# household, all but state the marital status.
data:
  valid: random:10%
  header: false
  separator: ","
  columns: [age, class_worker, det_ind_code, det_occ_code, education, wage_per_hour, hs_college, marital_stat,
            major_ind_code, major_occ_code, race, hisp_origin, sex, union_member, unemp_reason, full_or_part_emp,
            capital_gains, capital_losses, stock_dividends, tax_filer_stat, region_prev_res, state_prev_res,
            det_hh_fam_stat, det_hh_summ, instance_weight, mig_chg_msa, mig_chg_reg, mig_move_reg, mig_same,
            mig_prev_sunbelt, num_emp, fam_under_18, country_father, country_mother, country_self, citizenship,
            own_or_self, vet_question, vet_benefits, weeks_worked, year, income]
features:
  label: [income==50000+., marital_stat==Never married]
  fields:
    categories:
      ids: vocabulary
      min_count: 5
      columns: [class_worker, det_ind_code, det_occ_code, education, hs_college, major_ind_code, major_occ_code, race,
                hisp_origin, sex, union_member, unemp_reason, full_or_part_emp, tax_filer_stat, region_prev_res,
                state_prev_res, det_hh_fam_stat, det_hh_summ, mig_chg_msa, mig_chg_reg, mig_move_reg, mig_same,
                mig_prev_sunbelt, num_emp, fam_under_18, country_father, country_mother, country_self, citizenship,
                own_or_self, vet_question, vet_benefits, year]
    # Gains and losses take about a hundred values each, which say more than their size does.
    amounts: {ids: vocabulary, min_count: 5, columns: [age, capital_gains, capital_losses, weeks_worked]}
  dense:
    columns: [age, wage_per_hour, capital_gains, capital_losses, stock_dividends, instance_weight, weeks_worked]
model: {name: mmoe, experts: 4, expert_mlp: [64], tower_mlp: [32], dropout: 0.2}
embeddings: {dim: 8, init_range: 0.3, optimizer.lr: 0.2}
optimizer: {lr: 0.006}
schedule: {decay_epochs: 5}
train: {batch_size: 1024, epochs: 5}
