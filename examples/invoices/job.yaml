# rayform run examples/invoices/job.yaml && rayform report out/demo
# draw.py drew the PDFs. Each field of invoice.py is a quote, so none can be made up.
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: pdfs
output: ../../out/demo
system: Copy the invoice's supplier, number, date and total as JSON.
prompt: "{text}"
examples:
  - text: |-
      Redfern Tools Ltd
      2 Mill Yard, Derby
      Bill to: Ashgrove Hotel
      Invoice number: RT-1180
      Invoice date: 20 January 2030
      Pay by: 19 February 2030
      Item Quantity Price Amount
      Drill 2 £550.00 £1,100.00
      Net £1,100.00
      Tax £220.00
      Total £1,320.00
    answer: {supplier: Redfern Tools Ltd, number: RT-1180, date: 20 January 2030, total: "1,320.00"}
  - text: |-
      Pinegate Cleaning Co.
      31 Dock Street, Hull
      Bill to: Ashgrove Hotel
      Invoice number: PC-7264
      Invoice date: 18/02/2030
      Pay by: 20/03/2030
      Item Quantity Price Amount
      Windows 3 £45.50 £136.50
      Carpets 2 £96.00 £192.00
      Net £328.50
      Tax £65.70
      Total £394.20
    answer: {supplier: Pinegate Cleaning Co., number: PC-7264, date: 18/02/2030, total: "394.20"}
sampling_params:
  max_tokens: 96
  structured_outputs:
    json: invoice:Invoice
